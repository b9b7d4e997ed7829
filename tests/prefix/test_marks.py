"""Marks are learned from templates shaped like those of the well-known families."""

import re

import pytest

from vllm_kvplug.prefix.marks import ChatMarks


def template(opening, closing="", generation_prompt=None, start="", refuses=()):
    """`opening` and `closing` are by role, or one format for all."""

    def of(part, role):
        return part[role] if isinstance(part, dict) else part.format(role=role)

    def render(messages, with_generation_prompt):
        if any(message["role"] in refuses for message in messages):
            raise ValueError("this role is not supported")
        texts = [
            f"{of(opening, m['role'])} {m['content']} {of(closing, m['role'])}" for m in messages
        ]
        ending = of(opening, "assistant") if generation_prompt is None else generation_prompt
        text = " ".join([start, *texts, ending * with_generation_prompt])
        return [hash(word) for word in re.findall(r"\S+", text)]

    return render


DEEPSEEK = {"system": "", "user": "<User>", "assistant": "<Assistant>"}
INSTRUCTIONS = {"system": "[SYSTEM]", "user": "[INST]", "assistant": ""}
# With the tokens that follow the reply's position, and those before the system prompt's end.
FAMILIES = {
    "chatml": (template("<start> {role} nl", "<end> nl", "<start> assistant nl <think> nl"), 5, 5),
    "headers": (template("<head> {role} </head> nl", "<eot>", start="<bos>"), 4, 6),
    "a token per role": (template(DEEPSEEK, "", "<Assistant> <think>", "<bos>"), 2, 1),
    "nested tags": (
        template(
            "<open> message {role} <sep>",
            "<close> message <sep>",
            "<open> message assistant <sep> <open> think <sep>",
        ),
        7,
        7,
    ),
    "no generation prompt": (
        template(INSTRUCTIONS, {"system": "[/SYSTEM]", "user": "[/INST]", "assistant": "</s>"}),
        1,
        2,
    ),
}


def chat(*texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


@pytest.mark.parametrize(("render", "after", "markup"), FAMILIES.values(), ids=FAMILIES)
def test_the_last_opening_and_the_system_prompts_end_are_found(render, after, markup):
    marks, prompt = ChatMarks.learn(render), render(chat("a b c", "d", "e f", "g h"), True)
    assert marks.reply_start(prompt, len(prompt), 0) == len(prompt) - after
    assert marks.system_end(prompt, len(prompt), 0) == 3 + markup


@pytest.mark.parametrize("lookahead", [0, 1, 3])
@pytest.mark.parametrize("render", [each[0] for each in FAMILIES.values()], ids=FAMILIES)
def test_later_prompts_repeat_all_that_a_key_covers(render, lookahead):
    marks, prompt = ChatMarks.learn(render), render(chat("a b c d", "e f g"), True)
    next_turn, other_user = chat("a b c d", "e f g", "h", "i"), chat("a b c d", "x y")
    for position, later in [
        (marks.reply_start(prompt, len(prompt), lookahead), next_turn),
        (marks.system_end(prompt, len(prompt), lookahead), other_user),
    ]:
        assert prompt[: position + lookahead] == render(later, True)[: position + lookahead]


def test_a_template_with_no_system_role_still_has_its_reply_mark():
    render = template("<turn> {role}", "<end>", refuses=["system"])
    marks, prompt = ChatMarks.learn(render), render(chat("", "a b")[1:], True)
    assert (marks.reply_start(prompt, len(prompt), 0), marks.user) == (5, None)


@pytest.mark.parametrize("render", [template("{role}", refuses=["user"]), template("")])
def test_a_template_that_fails_or_has_no_markup_gives_no_marks(render):
    assert ChatMarks.learn(render) is None


def test_an_opening_far_from_the_end_is_no_generation_prompt():
    render = FAMILIES["chatml"][0]
    prompt = render(chat("a", "b", "word " * 100), False)
    assert ChatMarks.learn(render).reply_start(prompt, len(prompt), 0) is None


@pytest.mark.parametrize("family", ["chatml", "nested tags"])
def test_the_point_lies_before_system_messages_that_end_the_prompt(family):
    render, messages = FAMILIES[family][0], chat("a", "b c")
    reminders = [{"role": "system", "content": "answer in JSON " * 40}] * 2
    prompt = render(messages + reminders, True)
    assert ChatMarks.learn(render).reply_start(prompt, len(prompt), 0) == len(
        render(messages, False)
    )


def test_a_template_that_ignores_the_flag_is_marked_before_its_thinking_mode():
    def with_mode(mode):
        silent = dict.fromkeys(["system", "user", "assistant"], "")
        return template(silent | {"user": "<User>"}, silent | {"user": mode})

    marks = ChatMarks.learn(with_mode("<Assistant> </think>"))
    prompt = with_mode("<Assistant> <think>")(chat("a", "b"), True)
    assert marks.reply_start(prompt, len(prompt), 0) == len(prompt) - 2


def test_a_system_prompt_with_no_question_is_no_reminder():
    render = FAMILIES["chatml"][0]
    prompt = render(chat("a b"), True)
    assert ChatMarks.learn(render).reply_start(prompt, len(prompt), 0) == len(prompt) - 5
