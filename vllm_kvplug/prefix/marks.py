"""Where a chat's messages begin, learned by rendering a few probe chats with the model's template.

A scheduler sees only token ids, so it finds a message by its *mark*: the tokens that the template
puts before it. A mark only suggests a position for a resume point. Keys are hashes of the tokens,
so a wrong mark can cause a miss but never a wrong hit.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

logger = logging.getLogger(__name__)

Render = Callable[[list[dict[str, str]], bool], Sequence[int]]
"""Gives the token ids of some messages, with the generation prompt if the flag is set."""

GENERATION_PROMPT_TOKENS = 64
"""How far from a prompt's end the reply's opening token is looked for."""
REMINDER_TOKENS = 4096
"""How far before the generation prompt a system message's opening token is looked for."""

_SYSTEM = {"role": "system", "content": "Answer briefly"}
_QUESTION = {"role": "user", "content": "Name one river"}
_OTHER_QUESTION = {"role": "user", "content": "Count to three"}
_ANSWER = {"role": "assistant", "content": "Danube"}


class Mark(NamedTuple):
    """The opening of one role's messages."""

    tokens: tuple[int, ...]
    """The shortest prefix of the opening that is unique in the template."""
    stable_tokens: int
    """The opening's whole length: the tokens that later prompts repeat."""

    def first(self, tokens: Sequence[int], start: int, stop: int) -> int | None:
        """Where it first begins in `tokens[start:stop]`."""
        while True:
            try:
                start = tokens.index(self.tokens[0], start, stop)
            except ValueError:
                return None
            if self.begins_at(tokens, start):
                return start
            start += 1

    def last(self, tokens: Sequence[int], start: int, stop: int) -> int | None:
        """Where it last begins in `tokens[start:stop]`."""
        backwards = enumerate(reversed(tokens[start:stop]), 1)
        candidates = (stop - back for back, token in backwards if token == self.tokens[0])
        return next((at for at in candidates if self.begins_at(tokens, at)), None)

    def begins_at(self, tokens: Sequence[int], position: int) -> bool:
        return tuple(tokens[position : position + len(self.tokens)]) == self.tokens


@dataclass(frozen=True, slots=True)
class ChatMarks:
    reply: Mark
    user: Mark | None
    """None if the template has no system message, or folds it into the first user message."""
    reminder: Mark | None = None
    """Opens a system message late in a chat, where the template opens every role alike."""

    @classmethod
    def learn(cls, render: Render) -> Self | None:
        """None if the model has no template, or if a reply's opening changes on the next turn."""
        reply = _probe(_reply_mark, render)
        if reply is None:
            return None
        return cls(
            reply, _probe(_user_mark, render), _probe(partial(_reminder_mark, reply), render)
        )

    def reply_start(self, tokens: Sequence[int], length: int, lookahead_tokens: int) -> int | None:
        """The position before the generation prompt of `tokens[:length]`; None if it has none."""
        start = self.reply.last(tokens, max(length - GENERATION_PROMPT_TOKENS, 0), length)
        # Kimi-K3's template spells out `tool_choice` and `response_format` in system messages just
        # before the generation prompt. The next turn has the reply in their place.
        floor = max(length - REMINDER_TOKENS, 0)
        while start and self.reminder:
            previous = self.reply.last(tokens, floor, start)
            if previous is None or not self.reminder.begins_at(tokens, previous):
                break
            if self.reply.first(tokens, 0, previous) is None:
                break  # That is the system prompt itself.
            start = previous
        return _before(start, self.reply, lookahead_tokens)

    def system_end(self, tokens: Sequence[int], length: int, lookahead_tokens: int) -> int | None:
        """The position before the first user message, and so after the system prompt and tools."""
        if self.user is None:
            return None
        return _before(self.user.first(tokens, 0, length), self.user, lookahead_tokens)


def _before(start: int | None, mark: Mark, lookahead_tokens: int) -> int | None:
    """`start`, lowered until the drafter's lookahead, which a key hashes, ends in the opening."""
    return None if start is None else start - max(lookahead_tokens - mark.stable_tokens, 0)


def _probe(learn: Callable[[Render], Mark | None], render: Render) -> Mark | None:
    try:
        return learn(render)
    except Exception as error:  # A template is a program, and may raise anything.
        logger.debug("The chat template refused a probe chat: %r", error)
        return None


def _reply_mark(render: Render) -> Mark | None:
    prompt = render([_QUESTION], True)
    stop = _shared_tokens(prompt, render([_QUESTION, _ANSWER, _OTHER_QUESTION], True))
    start = _shared_tokens(prompt, render([_QUESTION], False))
    if start >= stop:  # The template opens the reply with or without the flag.
        start = len(prompt) - _shared_tokens(prompt[::-1], render([_OTHER_QUESTION], True)[::-1])
    marks = _marks(prompt[start:stop])
    return next((mark for mark in marks if mark.last(prompt, 0, len(prompt)) == start), None)


def _user_mark(render: Render) -> Mark | None:
    """The tokens that open a user message after a system message, after a reply, and first."""
    leads = []
    for history in ([_SYSTEM], [_QUESTION, _ANSWER], []):
        one, other = (render([*history, last], True) for last in (_QUESTION, _OTHER_QUESTION))
        leads.append(one[: _shared_tokens(one, other)])
    lead = leads[0]
    start = len(lead) - _shared_tokens(*(each[::-1] for each in leads))
    marks = _marks(lead[start:])
    return next((mark for mark in marks if mark.first(lead, 0, len(lead)) == start), None)


def _reminder_mark(reply: Mark, render: Render) -> Mark | None:
    """A system message's opening, up to the first token that differs from other roles'."""
    prompt, system = render([_QUESTION], True), render([_QUESTION, _SYSTEM], True)
    start = reply.last(prompt, 0, len(prompt))
    if start is None or not reply.begins_at(system, start):
        return None
    others = prompt, render([_QUESTION, _SYSTEM | {"role": "user"}], True)
    stop = 1 + max(_shared_tokens(system, other) for other in others)
    return Mark(tuple(system[start:stop]), stop - start)


def _marks(opening: Sequence[int]) -> list[Mark]:
    """One mark per prefix of `opening`, the shortest first."""
    return [Mark(tuple(opening[: size + 1]), len(opening)) for size in range(len(opening))]


def _shared_tokens(*sequences: Sequence[int]) -> int:
    """The length of their common prefix."""
    differing = (at for at, ids in enumerate(zip(*sequences, strict=False)) if len(set(ids)) > 1)
    return next(differing, min(map(len, sequences)))
