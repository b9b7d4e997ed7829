"""Seeded requests with shared prefixes, interleaved, over a pool too small for them.

The rig checks every reused byte, and that no page or lock has leaked.
"""

import random

import pytest

from tests.sglang.in_process.test_drafts import eagle
from tests.sglang.in_process.test_models import CACHES
from tests.support.pools import PoolProcess
from tests.support.sglang_rig import Rank
from tests.support.vllm_server import tokens

pytestmark = pytest.mark.sglang

WAVES, MAX_PROMPT_TOKENS = 12, 800


def storm(rank, seed):
    """Returns how many requests were aborted. Each wave has up to three requests at once."""
    rng, aborted = random.Random(seed), 0
    transcripts = [tokens(600, seed)]

    def new_tokens(most):
        return tokens(rng.randint(1, most), rng.getrandbits(32))

    def new_prompt():
        earlier = rng.choice(transcripts[-6:])
        # Cuts next to a page boundary are where a key and its bytes could disagree.
        cut = rng.choice([len(earlier)] * 3 + [rng.randrange(600), 256, 257, 512, 513])
        return [*earlier[:cut], *new_tokens(100)][:MAX_PROMPT_TOKENS]

    for _ in range(WAVES):
        waiting = [rank.enqueue(new_prompt()) for _ in range(rng.randint(1, 3))]
        running = []
        while waiting or running:
            request = rng.choice(waiting + running)
            rank.cache.check_hicache_events()
            if request in running:
                running.remove(request)
                rank.end(request, reply := new_tokens(150))
                transcripts.append([*request.origin_input_ids, *reply])
                continue
            waiting.remove(request)
            if rng.random() < 0.15:
                rank.cache.linker.release_request(request.cache_request_handle)
                aborted += 1
            else:
                rank.admit(request)
                running.append(request)
        rank.settle()
        if rng.random() < 0.8:
            rank.evict_everything()
    return aborted


def weather(pool, rank, seed=1):
    with rank:
        assert storm(rank, seed)
    counters = pool.stats().counters
    assert counters.hit_tokens > 2000
    assert counters.evictions


@pytest.mark.parametrize(
    ("name", "pool_mib"),
    [("v3.2-mtp", 64), ("v4", 48), ("v4-mtp", 56), ("mxfp8-interleaved", 80), ("fp4-mx", 48)],
)
def test_a_published_geometry(name, pool_mib):
    model, dtype, flags, _ = CACHES[name]
    with PoolProcess(size=f"{pool_mib}MiB") as pool:
        steps = "--chunked-prefill-size", 512
        weather(pool, Rank(pool, model, *flags, *steps, pools={"kv_cache_dtype": dtype}))


@pytest.mark.parametrize(
    ("family", "pool_kib"), [("dense", 3072), ("window", 4096), ("small-gdn", 2048)]
)
def test_a_draft(family, pool_kib):
    with PoolProcess(size=f"{pool_kib}KiB") as pool:
        weather(pool, Rank(pool, family, *eagle(pool), "--chunked-prefill-size", 256))
