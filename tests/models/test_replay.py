"""`kvplug replay`, against figures worked out by hand and against a simulation of its own."""

import itertools
import json
import random
from collections import OrderedDict

import pytest

from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.models.plan import DeploymentPlan
from vllm_kvplug.models.policies import CachePolicy
from vllm_kvplug.models.replay import replay
from vllm_kvplug.models.trace import TraceRequest

K3 = "--model kimi-k3 --tp 8 --dcp 8 --kv-cache-dtype fp8"
CHUNK_BYTES, STATE_BYTES, STATE_PAGE_BYTES = 8 * 2_654_208, 8 * 56_171_520, 8 * 61_046_784


@pytest.fixture
def trace(save):
    def trace(*prompts):
        """Each prompt is a list of K3 chunks, and has 100 more tokens of its own."""
        lines = (
            {
                "input_length": 1536 * len(chunks) + 100,
                "output_length": 50,
                "hash_ids": [f"{chunk}.{block}" for chunk in chunks for block in range(3)],
            }
            for chunks in prompts
        )
        return save("trace.jsonl", "\n".join(map(json.dumps, lines)))

    return trace


def test_a_next_turn_hits_at_once_and_a_shared_prefix_from_its_third_use(kvplug, trace):
    path = trace("ab", "abc", "ax", "ay")
    outcome = kvplug.json("replay", path, K3, "--pool-size 1TiB")
    assert outcome == {
        "pool_bytes": 1 << 40,
        "token_hit_rate": 3 * 1536 / (9 * 1536 + 400),
        "bytes_written": 5 * CHUNK_BYTES + 5 * STATE_BYTES,
        "requests": 4,
        "input_tokens": 9 * 1536 + 400,
        "hit_tokens": {"boundary": 2 * 1536, "branch": 1536, "end": 0, "chunk": 0}
        | {"message": 0, "requested": 0},
        "shortfall_tokens": 1536,
    }
    assert "32.4%" in kvplug.text("replay", path, K3, "--pool-size 1TiB")


@pytest.mark.parametrize(
    ("flags", "hit_chunks", "bytes_written"),
    [
        ("--states every-chunk", 9, 11 * (CHUNK_BYTES + STATE_PAGE_BYTES)),
        ("--states whole-blocks", 8, 8 * CHUNK_BYTES + STATE_PAGE_BYTES),
        ("--replies", 0, 11 * CHUNK_BYTES + 5 * STATE_BYTES + 2 * 149 * 24 * 576),
    ],
)
def test_each_way_of_storing_writes_its_own_bytes(kvplug, trace, flags, hit_chunks, bytes_written):
    path = trace("abcdefghij", "abcdefghiX")
    outcome = kvplug.json("replay", path, K3, "--pool-size 1TiB", flags)
    assert sum(outcome["hit_tokens"].values()) == 1536 * hit_chunks
    assert outcome["bytes_written"] == bytes_written


def test_a_dense_model_hits_on_chunks_but_never_on_a_whole_prompt(kvplug, save):
    path = save("trace.jsonl", '{"input_length": 1024, "hash_ids": [1, 2]}\n' * 2)
    outcome = kvplug.json("replay", path, "--model llama-3.1-8b --pool-size 1g")
    assert sum(outcome["hit_tokens"].values()) == 1023


@pytest.mark.parametrize(("speculative_tokens", "end"), [(0, 2699), (1, 3 * 800)])
def test_only_states_that_vllm_can_leave_are_kept(speculative_tokens, end):
    """Under speculation, a reply leaves one at the last block boundary that it crossed."""
    plan = DeploymentPlan.of("qwen3.5-27b", EngineFlags(speculative_tokens=speculative_tokens))
    shared, reply, branch = (0, 2000), (9, 600), 1792
    requests = [TraceRequest([shared, (token, 100)], [reply]) for token in (1, 2, 3)]
    requests.append(TraceRequest([shared, (3, 100), reply, (4, 100)]))
    hit_tokens = replay(requests, plan, 1 << 40, CachePolicy()).hit_tokens
    assert (hit_tokens["branch"], hit_tokens["end"]) == (branch, end)


def conversations(count):
    """Turns of many chats, under three system prompts."""
    generator, new_chunk = random.Random(0), itertools.count(3).__next__
    prompts = []
    for _ in range(count):
        continues = prompts and generator.random() < 0.5
        start = generator.choice(prompts[-40:]) if continues else [generator.randrange(3)]
        prompts.append(start + [new_chunk() for _ in range(generator.randint(1, 8))])
    return prompts


def plain_lru(prompts, pool_bytes):
    """The token hit rate on K3, by a simulation that shares no code with the pool."""
    cache, hit_chunks = OrderedDict(), 0
    for chunks in prompts:
        matched = sum(1 for _ in itertools.takewhile(cache.__contains__, chunks))
        hit = max((n for n in range(1, matched + 1) if (chunks[n - 1],) in cache), default=0)
        hit_chunks += hit
        states = {(chunks[n - 1],): STATE_BYTES for n in (hit, matched, len(chunks)) if n}
        for key, size_bytes in (states | dict.fromkeys(reversed(chunks), CHUNK_BYTES)).items():
            cache[key] = size_bytes
            cache.move_to_end(key)
        while sum(cache.values()) > pool_bytes:
            cache.popitem(last=False)
    return 1536 * hit_chunks / sum(1536 * len(chunks) + 100 for chunks in prompts)


def test_lru_agrees_with_an_independent_simulation(kvplug, trace):
    prompts = conversations(400)
    outcomes = kvplug.json(
        "replay", trace(*prompts), K3, "--eviction lru --pool-size 8g,16g --pool-size 1,024GiB"
    )
    expected = [plain_lru(prompts, gib << 30) for gib in (8, 16, 1024)]
    assert [each["token_hit_rate"] for each in outcomes] == pytest.approx(expected, abs=0.005)
    assert expected[0] + 0.05 < expected[1] < expected[2] - 0.05


@pytest.mark.slow
def test_the_plot_has_the_pool_beside_its_rivals(kvplug, trace):
    import matplotlib

    path = trace(*conversations(30))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        outcomes = kvplug.json("replay", path, K3, "--pool-size 2g,8g --plot rate.svg")
    drawn = path.with_name("rate.svg").read_text()
    rates = [f"{each['token_hit_rate']:.1%}" for each in outcomes]
    assert all(text in drawn for text in ("whole blocks", "in every chunk", "8 GiB", *rates))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("absent.jsonl --pool-size 1g", "cannot read 'absent.jsonl'"),
        ("trace.jsonl --pool-size 1g,", "not a size"),
        ("trace.jsonl --pool-size 128,256", "give a unit"),
        ("trace.jsonl --pool-size 65TiB", "limit is 64 TiB"),
        ("trace.jsonl --pool-size 1g --chunk-tokens 1540", "chunk_tokens=1544 works"),
        ("trace.jsonl --pool-size 1g --trace-block-tokens 16", "line 1: "),
        ("trace.jsonl --pool-size 1g --plot rate.doc", ".png"),
        ("trace.jsonl --pool-size 1g --plot absent/rate.png", "no folder"),
    ],
)
def test_a_mistake_gets_one_line_that_names_its_cause(kvplug, trace, flags, cause):
    trace("ab")
    assert cause in kvplug.refusal("replay", flags, K3)


def test_a_prompt_past_the_pools_limit_is_refused(kvplug, save):
    path = save("trace.jsonl", '{"input_length": 140000, "hash_ids": []}')
    flags = "--model llama-3.1-8b --pool-size 1g --chunk-tokens 1 --trace-block-tokens 1000000"
    assert "request 1 of the trace" in kvplug.refusal("replay", path, flags)
