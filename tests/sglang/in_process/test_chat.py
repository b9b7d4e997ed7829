"""Where a chat resumes with SGLang's own cache emptied. The rig checks every reused byte."""

import pytest
import torch
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalInputs
from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder

from tests.support.chat_models import DROPS_REASONING, KEEPS_REPLIES, chat_tokenizer
from tests.support.sglang_chat import message, rendered, reusable_tokens, scripted_chat
from tests.support.sglang_rig import Rank
from tests.support.vllm_server import tokens
from vllm_kvplug.engines.sglang import compat
from vllm_kvplug.prefix.sampling import GIVE_UP_AFTER, SAMPLE_EVERY

pytestmark = pytest.mark.sglang

HYBRIDS = ["window", "small-gdn"]
CHAT_MODEL = {"template": DROPS_REASONING}
TOKENIZER = chat_tokenizer()
CHAT = [rendered(messages, TOKENIZER) for messages in scripted_chat().values()]
MESSAGE_STARTS = [0, 661, 882, 1103, 1324, 1103, 0, 1303, 1303]
"""For each of `CHAT`: an earlier prompt's reply opens there, or its system prompt ends."""
GENERATION_PROMPT_TOKENS = 3


def chat_rank(pool, family, *flags, page=64, **options):
    if family == "small-gdn":
        flags = ["--mamba-radix-cache-strategy", "extra_buffer", *flags]
    return Rank(pool, family, "--page-size", page, *flags, **{"checkpoint": CHAT_MODEL} | options)


def serve_from_the_pool(rank, prompt, reply=(), **fields):
    rank.evict_everything()
    return rank.serve(prompt, reply, **fields)


def question(length, seed):
    """A prompt of `length` tokens with no system message."""
    return rendered([message("user", length - 3 - GENERATION_PROMPT_TOKENS, seed)], TOKENIZER)


def next_turn(prompt, seed):
    turn = [message("assistant", 20, seed), message("user", 70, seed)]
    return prompt[:-GENERATION_PROMPT_TOKENS] + rendered(turn, TOKENIZER)


@pytest.mark.parametrize("page", [1, 16, 64])
@pytest.mark.parametrize("family", ["dense", *HYBRIDS])
def test_a_chat_resumes_just_before_its_last_message(pool, family, page):
    grid = 64 if family == "small-gdn" else page
    with chat_rank(pool, family, page=page) as rank:
        reused = [serve_from_the_pool(rank, prompt, tokens(70, seed=1)) for prompt in CHAT]
    assert reused == [start // grid * grid for start in MESSAGE_STARTS]
    assert sum(reused) / sum(reusable_tokens(CHAT)) > 0.96


@pytest.mark.parametrize("family", ["dense", *HYBRIDS])
def test_a_chat_served_from_sglangs_own_cache_can_move_to_another_server(pool, family):
    with chat_rank(pool, family) as rank:
        for prompt in CHAT[:3]:
            rank.serve(prompt, tokens(70, seed=1))
    with chat_rank(pool, family) as rank:
        assert rank.serve(CHAT[3]) == 1088


def test_a_state_with_no_tracking_buffer_resumes_at_the_exact_token(pool):
    flags = ["--mamba-radix-cache-strategy", "no_buffer"]
    with chat_rank(pool, "small-gdn", *flags, page=1) as rank:
        assert [serve_from_the_pool(rank, prompt) for prompt in CHAT] == MESSAGE_STARTS


@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.parametrize(("page", "step_tokens"), [(64, 256), (16, 208), (16, 112)])
def test_chunked_prefill_leaves_points_near_the_same_places(pool, family, page, step_tokens):
    with chat_rank(pool, family, "--chunked-prefill-size", step_tokens, page=page) as rank:
        reused = [serve_from_the_pool(rank, prompt) for prompt in CHAT]
    for tokens_reused, start in zip(reused, MESSAGE_STARTS, strict=True):
        assert start - 3 * 64 < tokens_reused <= start


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_step_is_cut_only_if_the_reply_opens_before_the_last_page(pool, family):
    with chat_rank(pool, family) as rank:
        for length, steps, reused in [(300, 1, 256), (322, 2, 256), (323, 1, 320)]:
            prompt, before = question(length, seed=length), rank.prefill_steps
            rank.serve(prompt)
            assert rank.prefill_steps - before == steps
            assert serve_from_the_pool(rank, next_turn(prompt, seed=1)) == reused


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_turn_stores_two_points_however_many_steps_it_takes(pool, family):
    first = question(200, seed=1)
    second = first[:-GENERATION_PROMPT_TOKENS] + question(1500, seed=2)
    with chat_rank(pool, family, "--chunked-prefill-size", 256) as rank:
        rank.serve(first)
        before = pool.stats().entries
        assert serve_from_the_pool(rank, second, tokens(200, seed=3)) == 192
    chunks = (len(second) + 200) // 256
    assert pool.stats().entries - before == chunks + 2


@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.parametrize(("settings", "entries"), [({}, 0), ({"min_resume_tokens": 64}, 1)])
def test_a_short_request_stores_no_point(pool, family, settings, entries):
    with chat_rank(pool, family, settings=settings) as rank:
        rank.serve(question(100, seed=1), tokens(10, seed=2))
    assert pool.stats().entries == entries


@pytest.mark.parametrize("family", HYBRIDS)
def test_ends_that_never_hit_are_only_sampled_until_one_does(pool, family):
    reply = tokens(128, seed=0)
    with chat_rank(pool, family, settings={"chunk_tokens": 1024}) as rank:
        for seed in range(GIVE_UP_AFTER["end"] + 1):
            prompt = question(140, seed)
            rank.serve(prompt, reply)
            assert serve_from_the_pool(rank, next_turn(prompt, seed), reply) == 128

        before = pool.stats().entries
        prompts = [question(140, seed=100 + index) for index in range(SAMPLE_EVERY)]
        for prompt in prompts:
            rank.serve(prompt, reply)
        assert pool.stats().entries - before == len(prompts) + 1

        assert 256 in (serve_from_the_pool(rank, [*p, *reply, 11]) for p in prompts)
        rank.serve(prompt := question(140, seed=200), reply)
        assert serve_from_the_pool(rank, [*prompt, *reply, 11]) == 256


@pytest.mark.parametrize("family", ["dense", *HYBRIDS])
def test_a_reply_that_comes_back_unchanged_is_reused(pool, family):
    prompt, reply = question(300, seed=1)[:-1], tokens(150, seed=2)
    with chat_rank(pool, family, checkpoint={"template": KEEPS_REPLIES}) as rank:
        rank.serve(prompt, reply)
        reused = serve_from_the_pool(rank, prompt + reply + question(50, seed=3)[:-1])
    assert reused == 448
    assert pool.stats().counters.hits["end"] == 1


def test_the_chat_template_flag_replaces_the_models(pool):
    (template := pool.folder / "mine.jinja").write_text(DROPS_REASONING)
    other = {"template": DROPS_REASONING.replace("<|im_start|>", "<s>")}
    with chat_rank(pool, "small-gdn", "--chat-template", template, checkpoint=other) as rank:
        assert [serve_from_the_pool(rank, prompt) for prompt in CHAT[-2:]] == [0, 1280]
    assert pool.stats().counters.hits["message"] == 1


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_prefix_with_no_marks_hits_at_its_last_chunk_from_the_third_use(pool, family):
    prompts = [tokens(600, seed=0) + tokens(300, seed) for seed in (1, 2, 3)]
    with Rank(pool, family) as rank:
        assert [serve_from_the_pool(rank, prompt) for prompt in prompts] == [0, 0, 512]


@pytest.mark.parametrize("family", ["dense", *HYBRIDS])
def test_a_request_can_name_positions(pool, family):
    document = tokens(700, seed=0)
    named = {"kvplug_checkpoints": [700, "end", 10**9, 400]}
    with chat_rank(pool, family) as rank:
        rank.serve(document + tokens(300, seed=1), custom_params=named)
        assert serve_from_the_pool(rank, document + tokens(300, seed=2)) == 640
        assert serve_from_the_pool(rank, document[:400] + tokens(300, seed=3)) == 384
    assert pool.stats().counters.hits["requested"] == 2


@pytest.mark.parametrize("family", HYBRIDS)
def test_no_step_is_cut_inside_an_image(pool, family):
    image = MultimodalDataItem(
        modality=Modality.IMAGE, feature=torch.ones(3, 8, 8), offsets=[(200, 383)]
    )
    image.set_pad_value()
    start, reused = tokens(200, seed=0) + [image.pad_value] * 184, []
    with chat_rank(pool, family) as rank:
        for seed in (1, 2):
            rank.evict_everything()
            request = rank.request(start + tokens(200, seed), {"kvplug_checkpoints": [256]})
            request.multimodal_inputs = MultimodalInputs([image])
            request.bind_multimodal_cache_namespace(cache_page_size=64)
            rank.cache.linker.prefetch(request)
            reused.append(rank.finish(request))
    assert reused == [0, 384]


@pytest.mark.parametrize("family", HYBRIDS)
def test_with_chunked_prefill_off_no_step_is_cut_and_the_prompts_end_is_kept(pool, family):
    prompt = question(322, seed=1)
    with chat_rank(pool, family, "--chunked-prefill-size", -1) as rank:
        assert [serve_from_the_pool(rank, prompt) for _ in range(2)] == [0, 320]
        assert rank.prefill_steps == 2


def test_an_sglang_with_another_cut_method_gets_a_warning_and_fewer_hits(pool, monkeypatch, capsys):
    monkeypatch.setattr(PrefillAdder, "_mamba_branch_cut", lambda self, req, **renamed: None)
    compat.hook_prefill_cuts.cache_clear()
    try:
        for _ in range(2):
            with chat_rank(pool, "small-gdn") as rank:
                assert serve_from_the_pool(rank, CHAT[0]) in (0, 640)
                assert serve_from_the_pool(rank, CHAT[1]) >= 640
                assert rank.prefill_steps == 2
    finally:
        compat.hook_prefill_cuts.cache_clear()
    assert capsys.readouterr().err.count("cannot end a prefill step") == 1
