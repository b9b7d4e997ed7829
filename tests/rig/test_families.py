"""The newest model families, on the specs that vLLM's model code gives at their real sizes."""

from dataclasses import replace

import pytest

from tests.support.chat_models import DROPS_REASONING, chat_tokenizer
from tests.support.rig.blueprint import tokens
from tests.support.rig.families import FAMILIES, is_available
from tests.support.rig.workload import FAMILY_STORMS, family_storm

pytestmark = pytest.mark.rig

PROMPT_TOKENS, REPLY_TOKENS = 1_150, 160
NEXT_TURN = dict.fromkeys(FAMILIES, 1_309) | {
    "deepseek-v4": 1_280,  # A compressed row of 128 tokens.
    "deepseek-v4.1": 1_280 - 128,  # A block, less the window that vLLM replays.
    "deepseek-v4.1 without replay": 1_280,
    "hy-v4-flash": 1_280,
    "dflash": 1_308,
    # A state is certain only at the reply's end or a block's, and neither is on a compressed row.
    "glm5next": 1_024,
    "qwen4exp": 1_056,
}


def family(name):
    if not is_available(name):
        pytest.skip(f"this vLLM has no {name}")
    return FAMILIES[name]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_next_turn_keeps_the_reply(start, name):
    engine = start(family(name))
    first = engine.run(tokens(PROMPT_TOKENS), REPLY_TOKENS)
    assert engine.run(first.text + tokens(9, seed=1), 10).reused == NEXT_TURN[name]


@pytest.mark.parametrize("name", FAMILY_STORMS)
def test_a_random_workload_reads_no_wrong_byte_and_leaks_nothing(name):
    if not is_available("kimi-k3.1"):
        pytest.skip("`make test-storm` has these on this vLLM")
    # So few requests may have no hit, and would then prove nothing.
    storms = (family_storm(name, requests=30, seed=seed) for seed in range(6))
    assert any(counts[what] for counts in storms for what in counts if what.endswith("hits"))


@pytest.mark.parametrize(
    ("name", "step_tokens"),
    [("kimi-k3.1", 1), ("glm5next", 16), ("deepseek-v4", 128), ("dflash", 1), ("llama-4", 1)],
)
def test_a_chat_resumes_at_its_last_message(start, name, step_tokens):
    engine, encode = start(family(name).but(chat_template=DROPS_REASONING)), chat_tokenizer().encode
    history = encode("<|im_start|> user") + tokens(700)
    engine.run(history + encode("<|im_start|> assistant") + tokens(900, seed=1)[:1], 40)
    reused = engine.run(history + encode("<|im_start|> assistant") + tokens(60, seed=2)).reused
    assert len(history) - step_tokens < reused <= len(history) + 2


@pytest.mark.parametrize("interleave", [1, 64])
def test_kimi_k3_1_resumes_inside_an_8192_token_block(start, interleave):
    engine = start(
        family("kimi-k3.1").but(tp=8, dcp=8, interleave=interleave, max_model_len=16_384)
    )
    assert engine.scheduler.block_size == 8_192
    first = engine.run(tokens(9_003), 3)
    assert engine.run(first.prompt).reused == 8_960
    assert engine.run(first.text + tokens(9, seed=1)).reused == 9_005


def test_llama_4_stores_only_the_open_run_of_its_local_layers(own_pool, start):
    pool = own_pool("64MiB")
    engine = start(family("llama-4").with_settings(resume_points=["end"]), pool)
    first = engine.run(tokens(8_180), 30)
    assert pool.stats().counters.stored_bytes == (8_209 + 3 * 17) * 512
    assert engine.run(first.text + tokens(9, seed=1)).reused == 8_209


def test_an_indexer_that_is_read_as_plain_rows_is_caught(shared_pool, monkeypatch):
    from tests.support.rig.engine import Engine

    mla, indexer = family("deepseek-v3.2").layers[:2]
    blueprint = FAMILIES["deepseek-v3.2"].but(layers=(mla, replace(indexer, scale_bytes=0)))
    with Engine(blueprint, shared_pool) as engine:
        first = engine.run(tokens(100), 3)
        with pytest.raises(AssertionError, match=r"layer 1 .* wrong rows"):
            engine.run(first.text + tokens(9, seed=1))


def test_a_hit_inside_a_rings_open_row_is_caught(shared_pool, monkeypatch):
    from tests.support.rig.engine import Engine

    state, mla, _, ring = family("glm5next").layers
    blueprint = FAMILIES["glm5next"].but(layers=(state, mla, ring))
    monkeypatch.setattr("vllm_kvplug.projection.kinds.Unstored.position_step_tokens", 1)
    with Engine(blueprint, shared_pool) as engine:
        first = engine.run(tokens(200), 3)
        with pytest.raises(AssertionError, match=r"\(ring\) .* wrong rows"):
            engine.run(first.text + tokens(9, seed=1))


def test_the_sparse_layouts_stay_opaque_on_rocm(start, monkeypatch):
    blueprint = family("deepseek-v3.2")
    monkeypatch.setattr("vllm_kvplug.engines.vllm.splitting._tiles_pages", lambda: True)
    engine = start(blueprint)
    first = engine.run(tokens(200), 3)
    assert engine.run(first.text + tokens(9, seed=1)).reused == 192
