"""Loads served against loads offered to a slow tier: `python -m benchmarks.tier_load`."""

import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.markdown import markdown_table
from tests.support.conversations import CHUNK_TOKENS, prompt, scope_of
from tests.support.dict_tier import DictTier, TieredPool
from vllm_kvplug.config.settings import DEFAULT_LOOKUP_S
from vllm_kvplug.connector.lookups import TIER_SHARE
from vllm_kvplug.prefix.entries import PointKind

OFFERED = (0.5, 1, 1.5, 2, 5)
SECONDS = 20
CHUNKS = 16
TIER_BYTES_PER_S = 1 << 20
SCOPE = scope_of(chunk_bytes=4_000)
WAIT_S = DEFAULT_LOOKUP_S * TIER_SHARE
METHOD = f"""\
Requests for different stored prompts of a hybrid arrive at a steady rate for {SECONDS} s. Each runs
the real lookup against a pool whose only tier is a simulated device, which reads one batch at a
time at a fixed speed. A request is served if its whole prompt and state arrive within {WAIT_S:g} s,
and its bytes are then checked. The capacity is measured in the same run, with no deadline. A
request that is not served is recomputed, so the last column is time lost."""


class SlowTier(DictTier):
    device = threading.Lock()

    def get(self, records, timeout_s):
        with self.device:
            time.sleep(sum(record.size_bytes for record in records) / TIER_BYTES_PER_S)
        return super().get(records, timeout_s)


def _tokens(seed):
    return prompt(seed, CHUNKS * CHUNK_TOKENS + 100)


def _stored(prompts):
    with TieredPool(tier := DictTier(), size_bytes=256 << 20) as pool:
        for seed in range(prompts):
            pool.talker(SCOPE).store(tokens := _tokens(seed), {len(tokens): PointKind.END})
        pool.drain()
    return tier.stored


def _offer(stored, prompts, per_s, wait_s):
    """Whether each request was served and how long it waited, and the time for all."""

    def request(seed):
        talker, tokens = pool.talker(SCOPE, wait_s=wait_s), _tokens(seed)
        asked_at = time.monotonic()
        return bool(talker.resume(tokens)), time.monotonic() - asked_at

    rng, requests = random.Random(0), []
    with (
        TieredPool(SlowTier(stored=stored), size_bytes=256 << 20) as pool,
        ThreadPoolExecutor(64) as threads,
    ):
        started_at = time.monotonic()
        for seed in range(prompts):
            due_at = started_at + (seed + rng.uniform(0, 0.5)) / per_s
            time.sleep(max(due_at - time.monotonic(), 0))
            requests.append(threads.submit(request, seed))
        outcomes = [each.result() for each in requests]
        return outcomes, max(time.monotonic() - started_at, prompts / per_s)


def _median_ms(seconds):
    return f"{1000 * statistics.median(seconds):,.0f}" if seconds else ""


# Target: at least 0.9 of the capacity is served, at 1.5 and at 5 times it.
def report():
    capacity_per_s = 20 / _offer(_stored(20), 20, per_s=1e6, wait_s=600)[1]
    stored, rows = _stored(round(max(OFFERED) * capacity_per_s * SECONDS)), []
    for offered in OFFERED:
        per_s = offered * capacity_per_s
        outcomes, seconds = _offer(stored, round(per_s * SECONDS), per_s, WAIT_S)
        served = [waited_s for is_served, waited_s in outcomes if is_served]
        others = [waited_s for is_served, waited_s in outcomes if not is_served]
        share = len(served) / seconds / capacity_per_s
        counts = f"{len(served)} of {len(outcomes)}"
        rows.append([f"{offered:g}", f"{share:.2f}", counts, *map(_median_ms, (served, others))])
    headings = [
        "offered / capacity",
        "served / capacity",
        "requests served",
        "median wait if served, ms",
        "median wait if not, ms",
    ]
    return f"{markdown_table(headings, rows)}\n\n{METHOD}"


if __name__ == "__main__":
    print(report())
