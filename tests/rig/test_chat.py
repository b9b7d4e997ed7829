"""A chat resumes at its last message, with no flag. The rig checks each byte."""

import functools
import json

import pytest

from tests.support import chat_scripts
from tests.support.chat_models import (
    DROPS_REASONING,
    GENERATION_PROMPT_TOKENS,
    KEEPS_REPLIES,
    chat_tokenizer,
    words,
)
from tests.support.chat_scripts import Reuse, message
from tests.support.rig.blueprint import (
    ATTENTION,
    DENSE,
    HYBRID,
    KIMI_K3,
    MLA_HYBRID,
    RECURRENT,
    STATE,
    WINDOW,
    WINDOWED,
    tokens,
)

pytestmark = pytest.mark.rig

tokenizer = functools.cache(chat_tokenizer)


def chatting(blueprint, template=DROPS_REASONING):
    """With kvplug's default settings."""
    return blueprint.but(chat_template=template, settings={}, max_model_len=2048, blocks=400)


CHAT = chatting(HYBRID.but(block=768))
ASYNC = {"async_scheduling": True}
DEPLOYMENTS = {
    "hybrid": CHAT,
    "async": CHAT.but(**ASYNC),
    "no-prefix-caching": CHAT.but(enable_prefix_caching=False, **ASYNC),
    "prefix-match-unit": CHAT.but(prefix_match_unit=16),
    "checkpoint-in-kernel": CHAT.but(checkpoint_alignment=16, block=192, **ASYNC),
    "short-steps": CHAT.but(max_num_batched_tokens=100, **ASYNC),
    "pp2": CHAT.but(pp=2, layers=(STATE, ATTENTION) * 2, **ASYNC),
    "dcp2": chatting(MLA_HYBRID.but(block=384)),
    **{name: CHAT.but(speculation=name, **ASYNC) for name in ("mtp", "eagle", "multi-mtp")},
    "ngram": CHAT.but(speculation="ngram"),
    "mtp-no-prefix-caching": CHAT.but(speculation="mtp", enable_prefix_caching=False),
    "mtp-checkpoint-in-kernel": CHAT.but(speculation="mtp", checkpoint_alignment=16, block=192),
    "states-only": chatting(RECURRENT),
    "state-window-attention": chatting(HYBRID.but(layers=(STATE, WINDOW, ATTENTION))),
    "window": chatting(WINDOWED),
    "window-mtp": chatting(WINDOWED.but(speculation="mtp")),
    "dense": chatting(DENSE),
}


def render(messages, tools=None, template=DROPS_REASONING):
    """As the API server does, which parses each call's arguments first."""
    messages = json.loads(json.dumps(messages))
    for call in (call for each in messages for call in each.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return tokenizer(template).apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, return_dict=False
    )


def run_with_late_stores(engine, prompt, max_tokens, **inputs):
    """No store runs until the request has ended, so a state that was not set aside is gone."""
    engine.forget()
    for copier in engine.copiers:
        copier.stores.clear()
    job = engine.submit(prompt, max_tokens, **inputs)
    engine.step_until(lambda: job.finished)
    engine.finish()
    return job


def play(engine, script, **sizes):
    reuse = Reuse()

    def ask(name, messages, tools=None):
        job = run_with_late_stores(engine, render(messages, tools), 20)
        reuse.record(name, job.prompt, job.reply, job.reused)
        return words(20, name)

    script(ask, "seed", **sizes)
    return reuse


def first_turn(seed, system_tokens=200):
    return [message("system", system_tokens, seed), message("user", 60, seed)]


def next_turn(messages, seed):
    return [*messages, message("assistant", 20, seed), message("user", 60, f"{seed} next")]


@pytest.mark.parametrize("blueprint", DEPLOYMENTS.values(), ids=DEPLOYMENTS)
def test_a_chat_and_a_tool_loop_reuse_nearly_all_that_they_could(start, blueprint):
    engine = start(blueprint)
    assert play(engine, chat_scripts.chat).share >= 0.97
    assert play(engine, chat_scripts.tool_loop).share >= 0.97


def test_each_request_resumes_before_an_opening_token(start):
    reuse = play(start(CHAT), chat_scripts.chat)
    system, question, reply = 500 + 3, 160 + 3, 20 + 3
    after = [system + question + turn * (reply + question) for turn in range(5)]
    assert reuse.reused == {
        "turn 1": 0,
        **{f"turn {turn}": after[turn - 2] for turn in (2, 3, 4, 5)},
        "regenerate": after[4],
        "edit": after[3],
        "user 1": 0,
        "user 2": 1250 + 3,
        "user 3": 1250 + 3,
    }


@pytest.mark.parametrize(
    "how", [{}, {"checkpoint_alignment": 64, "speculation": "mtp", "blocks": 48, **ASYNC}]
)
def test_kimi_k3_resumes_a_chat_inside_its_12288_token_block(own_pool, start, how):
    engine = start(KIMI_K3.but(chat_template=DROPS_REASONING, **how), own_pool("768MiB"))
    assert engine.scheduler.block_size == 12_288
    reuse = play(engine, chat_scripts.chat, system_tokens=5000, question_tokens=2000)
    assert reuse.share >= 0.99


def test_a_state_that_is_not_set_aside_is_caught(start, monkeypatch):
    engine = start(CHAT.but(layers=(STATE, ATTENTION)))
    monkeypatch.setattr("vllm_kvplug.connector.mover.copy_page", lambda *_: None)
    run_with_late_stores(engine, prompt := render(first_turn(0)), 5)
    engine.forget()
    job = engine.submit(prompt)
    with pytest.raises(AssertionError, match="wrong state"):
        engine.drain()
    engine.abort(job)


@pytest.mark.parametrize("how", [{}, {"speculation": "mtp", **ASYNC}], ids=["plain", "mtp"])
def test_a_preemption_after_any_step_costs_the_next_turn_nothing(start, how):
    engine = start(CHAT.but(max_num_batched_tokens=128, **how))
    for steps in range(1, 8):
        engine.forget()
        job = engine.submit(render(messages := first_turn(steps)), max_tokens=40)
        engine.step_until(lambda: engine.scheduler.running)
        for _ in range(steps - 1):
            engine.step()
        engine.preempt()
        engine.drain()
        assert len(job.starts) == 2
        reused = engine.run(render(next_turn(messages, steps))).reused
        assert reused == len(job.prompt) - GENERATION_PROMPT_TOKENS


def test_many_chats_at_once_each_resume_at_their_own_message(start):
    engine = start(CHAT.but(max_num_batched_tokens=512, **ASYNC))
    chats = [first_turn(seed, 130 + 37 * seed) for seed in range(12)]
    firsts = [engine.submit(render(chat), max_tokens=9) for chat in chats]
    engine.forget()
    seconds = [engine.submit(render(next_turn(chat, 0)), max_tokens=9) for chat in chats]
    engine.drain()
    expected = [len(job.prompt) - GENERATION_PROMPT_TOKENS for job in firsts]
    assert [job.reused for job in seconds] == expected


@pytest.mark.parametrize("speculation", [None, "mtp"])
def test_a_chat_with_images_resumes_up_to_the_first_that_differs(start, speculation):
    engine = start(CHAT.but(speculation=speculation))
    messages, cat, dog = first_turn(0), (210, 40, "a" * 64), (210, 40, "b" * 64)
    first = run_with_late_stores(engine, render(messages), 5, images=[cat])
    second = render(next_turn(messages, 0))
    assert engine.run(second, images=[cat]).reused == len(first.prompt) - GENERATION_PROMPT_TOKENS
    assert engine.run(second, images=[dog]).reused == 200 + 3


def test_no_step_ends_inside_an_image(start):
    engine, image = start(CHAT), (200, 90, "a" * 64)
    engine.run(tokens(300), images=[image])
    assert engine.run(tokens(295) + tokens(9, seed=1), images=[image]).reused == 290


def stored_points(pool, action):
    """How many entries `action` adds, for texts that are shorter than a chunk."""
    before = pool.stats().counters.stored_entries
    action()
    return pool.stats().counters.stored_entries - before


def test_a_usual_turn_writes_two_states_and_a_short_request_none(own_pool, start):
    pool = own_pool()
    engine = start(chatting(HYBRID).with_settings(chunk_tokens=2048), pool)
    messages, counts = first_turn(0), []
    for turn in range(4):
        counts.append(stored_points(pool, lambda m=messages: engine.run(render(m), max_tokens=9)))
        messages = next_turn(messages, turn)
    assert counts == [3, 2, 2, 2]  # The first turn also has the system prompt's.
    assert stored_points(pool, lambda: engine.run(render([message("user", 40, 0)]), 9)) == 0


def test_end_points_are_only_sampled_until_a_reply_comes_back_unchanged(start):
    engine = start(chatting(HYBRID, KEEPS_REPLIES))

    def converse(seed, keeps_reply):
        """Whether the second turn resumes at the end of the first one's reply."""
        first = engine.run(render([message("user", 140, seed)], template=KEEPS_REPLIES), 9)
        reply = first.reply if keeps_reply else tokens(9, seed)
        question = render([message("user", 9, seed)], template=KEEPS_REPLIES)
        return engine.run(first.prompt + reply + question).reused == len(first.text) - 1

    assert not any(converse(seed, keeps_reply=False) for seed in range(32))
    assert engine.figures["skipped_points end never_hits"] == 0
    assert not any(converse(seed, keeps_reply=False) for seed in range(32, 64))
    assert engine.figures["skipped_points end never_hits"] == 30
    exact = [converse(seed, keeps_reply=True) for seed in range(64, 84)]
    assert exact == [False] * 15 + [True] * 5


def test_a_chat_falls_back_to_the_chunk_grid_without_message_points(start):
    engine = start(CHAT.with_settings(resume_points="boundary, branch, end"))
    assert [engine.run(render(first_turn(0))).reused for _ in range(2)] == [0, 256]


@pytest.mark.parametrize("lacking", ["the method", "chunked prefill"])
def test_an_engine_that_cannot_cut_a_step_says_so_once_and_uses_its_own_checkpoints(
    start, warnings, monkeypatch, lacking
):
    blueprint = chatting(HYBRID.but(block=160))
    if lacking == "the method":
        from vllm.v1.core.sched.scheduler import Scheduler

        # As if it were renamed: the scheduler still has it, but no class does.
        method, name = Scheduler._reserve_prefill_lookahead, "_reserve_prefill_lookahead"
        monkeypatch.delattr(Scheduler, name)
    else:
        blueprint = blueprint.but(enable_chunked_prefill=False)
    engine = start(blueprint)
    if lacking == "the method":
        setattr(engine.scheduler, name, functools.partial(method, engine.scheduler))

    system = message("system", 600, 0)
    jobs = [engine.run(render([system, message("user", 250, user)]), 9) for user in range(3)]
    assert [job.reused for job in jobs] == [0, 0, 480]
    assert engine.run(jobs[0].prompt).reused == 800
    assert engine.run(jobs[0].text).reused == len(jobs[0].text) - 1
    assert ["cannot end a prefill step" in warning for warning in warnings()] == [True]
