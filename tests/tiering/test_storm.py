"""Many lookups and stores at once, over tiers that are slow, fail and damage records."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.conversations import Evicted, prompt, scope_of
from tests.support.dict_tier import DictTier
from tests.support.pools import wait_until
from vllm_kvplug.errors import TierError
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.storage.record import Verdict

pytestmark = pytest.mark.slow


class FlakyTier(DictTier):
    def __init__(self, name, delay_s):
        super().__init__(name)
        self._delay_s, self._rng = delay_s, random.Random(name)

    def get(self, records, timeout_s):
        read = super().get(records, timeout_s)
        if self._rng.random() < 0.1:
            start, size = self._rng.choice(records).extents[-1]
            self.view[start + size - 1] ^= 1
        return read

    def _enter(self, method, ids):
        time.sleep(self._rng.expovariate(1 / self._delay_s))
        if self._rng.random() < 0.002:
            raise TierError("a passing fault")


def storm(pool_on, monkeypatch):
    """Returns the pool, and how many hits came from a tier."""
    monkeypatch.setattr("vllm_kvplug.storage.load.BATCH_BYTES", 50_000)
    pool = pool_on(FlakyTier("near", 0.001), FlakyTier("far", 0.005), size_bytes=3 << 20)

    def user(seed):
        rng, from_tiers = random.Random(seed), 0
        talker = pool.talker(scope_of(needs_point=bool(seed % 3)))
        for _ in range(25):
            talker.wait_s = rng.choice([0.003, 0.03, 60, 60])
            tokens = prompt("system", 700) + prompt(rng.randrange(8), rng.choice([500, 1300, 2900]))
            try:
                from_tiers += bool(talker.resume(tokens) and talker.tier)
            except Evicted:
                continue
            talker.store(tokens, {700: PointKind.MESSAGE, len(tokens) - 30: PointKind.END})
        talker.close()
        return from_tiers

    with ThreadPoolExecutor(9) as threads:
        return pool, sum(threads.map(user, range(9)))


def test_every_byte_is_right_and_nothing_stays_held(pool_on, monkeypatch):
    pool, from_tiers = storm(pool_on, monkeypatch)
    assert from_tiers > 10
    assert pool.figures()["damaged_records"]
    pool.drain()
    entries = [entry for tree in pool.pool.trees.values() for entry in list(tree.entries.values())]
    wait_until(lambda: not any(entry.holds for entry in entries))
    assert pool.stats().reserved_slots == pool.stats().pinned_slots == 0


def test_the_storm_notices_records_that_go_unchecked(pool_on, monkeypatch):
    monkeypatch.setattr("vllm_kvplug.storage.async_tier.check", lambda *_: Verdict.VALID)
    with pytest.raises(AssertionError, match="wrong bytes"):
        storm(pool_on, monkeypatch)
