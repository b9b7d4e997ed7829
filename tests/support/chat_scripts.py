"""What chat users do, as scripts that any engine can play.

A script calls `ask(name, messages, tools=None)`, which returns the reply's text.
"""

import json
from itertools import takewhile
from operator import eq

from tests.support.chat_models import words


def message(role, tokens, seed):
    return {"role": role, "content": words(tokens, f"{role} {seed}")}


def chat(ask, seed, system_tokens=500, question_tokens=160):
    """Five turns, a regenerated reply and an edited question; then three users of one long system
    prompt."""
    history = [message("system", system_tokens, seed)]
    for turn in range(1, 6):
        history.append(message("user", question_tokens, f"{seed} {turn}"))
        history.append({"role": "assistant", "content": ask(f"turn {turn}", history)})
    ask("regenerate", history[:-1])
    ask("edit", [*history[:-2], message("user", question_tokens, f"{seed} edited")])
    system = message("system", system_tokens * 5 // 2, f"{seed} shared")
    for user in range(1, 4):
        ask(f"user {user}", [system, message("user", question_tokens // 4, f"{seed} user {user}")])


def tool_loop(ask, seed, system_tokens=500, question_tokens=160):
    """The template renders each call from its name and arguments, not as it was generated."""
    name, argument = words(2, seed).split()
    tools = [{"type": "function", "function": {"name": name, "description": words(90, seed)}}]
    system = message("system", system_tokens, f"{seed} agent")
    history = [system, message("user", question_tokens, f"{seed} task")]
    for step in range(1, 5):
        arguments = json.dumps({argument: ask(f"step {step}", history, tools)})
        call = {"id": f"call{step}", "type": "function"}
        call["function"] = {"name": name, "arguments": arguments}
        result = message("tool", question_tokens, f"{seed} {step}") | {"tool_call_id": call["id"]}
        history += [{"role": "assistant", "content": "", "tool_calls": [call]}, result]
    ask("another task", [system, message("user", question_tokens, f"{seed} other task")], tools)


def reusable(prompt, earlier_texts):
    """The longest start of all but the prompt's last token that an earlier text has."""
    agreeing = (takewhile(bool, map(eq, prompt[:-1], text)) for text in earlier_texts)
    return max(map(sum, agreeing), default=0)


class Reuse:
    """What each request reused, beside the most that it could."""

    def __init__(self):
        self.reused, self.possible, self._transcripts = {}, {}, []

    def record(self, name, prompt, reply, reused):
        self.reused[name], self.possible[name] = reused, reusable(prompt, self._transcripts)
        self._transcripts.append(prompt + reply)

    @property
    def share(self):
        return sum(self.reused.values()) / sum(self.possible.values())
