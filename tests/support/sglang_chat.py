"""A scripted chat, and how much of it any cache could reuse."""

from tests.support.chat_models import chat_tokenizer
from tests.support.chat_scripts import message, reusable


def scripted_chat(system=500, question=155, reply=60, shared_system=1300):
    """Each request's messages, by name and in order. The arguments are lengths in tokens."""
    requests, history = {}, [message("system", system, seed=0)]
    for turn in range(1, 5):
        history = [*history, message("user", question, seed=turn)]
        requests[f"turn {turn}"] = history
        history = [*history, message("assistant", reply, seed=10 + turn)]
    requests["regenerate"] = requests["turn 4"]
    requests["edit"] = [*requests["turn 4"][:-1], message("user", question, seed=20)]
    shared = message("system", shared_system, seed=30)
    for user in range(1, 4):
        requests[f"user {user}"] = [shared, message("user", question, seed=30 + user)]
    return requests


def rendered(messages, tokenizer=None):
    tokenizer = tokenizer or chat_tokenizer()
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def reusable_tokens(prompts):
    return [reusable(prompt, prompts[:index]) for index, prompt in enumerate(prompts)]
