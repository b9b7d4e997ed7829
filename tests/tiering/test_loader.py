"""Who gets a tier's bandwidth. Time is simulated, so every figure is a count."""

import asyncio
import random
import sys

import pytest
from msgspec.structs import replace

from tests.support.conversations import scope_of
from tests.support.dict_tier import DictTier
from tests.support.overload import SCOPE, Requests, SimulatedTier, chain_of, simulate
from vllm_kvplug.prefix.queries import Fetch
from vllm_kvplug.rpc.protocol import Commit, Reserve
from vllm_kvplug.shm.session import Session

CHUNKS_PER_S = 32


@pytest.mark.parametrize("offered", [1.5, 5])
@pytest.mark.parametrize("sizes", [(16, 16), (2, 30)], ids=["equal", "mixed"])
def test_an_overloaded_tiers_capacity_reaches_live_requests(offered, sizes):
    async def main(seconds=30):
        requests, rng, fetches = Requests(SimulatedTier(CHUNKS_PER_S, 0.3)), random.Random(0), []
        while asyncio.get_running_loop().time() < seconds:
            chunks = rng.randint(*sizes)
            fetch = asyncio.create_task(requests.fetch(chain_of(len(fetches), chunks)))
            fetches.append((chunks, fetch))
            await asyncio.sleep(rng.uniform(0.5, 1.5) * 16 / CHUNKS_PER_S / offered)
        served_chunks = sum([chunks for chunks, fetch in fetches if (await fetch)[0]])
        return served_chunks / CHUNKS_PER_S / asyncio.get_running_loop().time()

    assert simulate(main()) > 0.9


def test_a_request_that_cannot_be_served_in_time_is_told_at_once():
    async def main():
        requests = Requests(tier := SimulatedTier(CHUNKS_PER_S))
        await requests.fetch(chain_of("warm", 16))
        first = asyncio.create_task(requests.fetch(chain_of("first", 40)))
        await asyncio.sleep(0.01)
        asked_at = asyncio.get_running_loop().time()
        assert await requests.fetch(chain_of("second", 40)) == (False, False)
        assert asyncio.get_running_loop().time() == asked_at
        assert (await first)[0]
        await asyncio.sleep(10)
        assert tier.reads.total() == 16 + 40

    simulate(main())


def test_a_small_load_passes_a_large_one():
    async def main():
        requests = Requests(tier := SimulatedTier(CHUNKS_PER_S))
        large = asyncio.create_task(requests.fetch(chain_of("large", 300), wait_s=60))
        await asyncio.sleep(1)
        assert (await requests.fetch(chain_of("small", 2)))[0]
        assert tier.reads.total() < CHUNKS_PER_S + 20
        assert (await large)[0]

    simulate(main())


def test_loads_that_share_a_prefix_are_charged_for_it_once():
    async def main():
        requests = Requests(tier := SimulatedTier(CHUNKS_PER_S))
        await requests.fetch(chain_of("warm", 16))
        chains = [chain_of("document", 32) + chain_of(seed, 1)[1:] for seed in range(8)]
        assert all(whole for whole, _ in await asyncio.gather(*map(requests.fetch, chains)))
        assert tier.reads.total() == 16 + 32 + 8

    simulate(main())


@pytest.mark.parametrize(("recompute_s", "worth_it"), [(8.0, True), (3.0, False)])
def test_a_load_is_worth_waiting_for_while_it_will_beat_recomputing(recompute_s, worth_it):
    async def main():
        requests = Requests(SimulatedTier(CHUNKS_PER_S))
        return await requests.fetch(chain_of("long", 5 * CHUNKS_PER_S), 1.8, recompute_s)

    assert simulate(main()) == (False, worth_it)


def test_a_load_that_has_stopped_moving_is_not_worth_waiting_for():
    async def main():
        requests = Requests(tier := SimulatedTier(CHUNKS_PER_S * 10))
        await requests.fetch(chain_of("warm", 16))
        tier.read = lambda _: asyncio.sleep(3600)
        return await requests.fetch(chain_of("stuck", 16), 1.8, 60)

    assert simulate(main()) == (False, False)


def test_a_load_that_ends_without_reading_passes_the_tier_to_the_next():
    """Otherwise nothing would wake that next load, and it would keep its chunks pinned."""
    dense = replace(SCOPE, needs_point=False)

    async def main():
        requests, fetches = Requests(SimulatedTier(CHUNKS_PER_S), dense), []
        chains = [chain_of("last", 400), chain_of("recomputed", 300), chain_of("small", 8)]
        for chain, pause_s in zip(chains, (0.01, 1.5, 0.01), strict=True):
            fetches.append(asyncio.create_task(requests.fetch(chain, wait_s=4)))
            await asyncio.sleep(pause_s)
        engine = Session(requests.pool, dense)
        engine.reserve(chains[1], 0, [], [0])
        await asyncio.sleep(60)
        return engine.resident_chunks(chains[0])

    assert simulate(main()) == 400


@pytest.mark.slow
def test_loading_and_writing_a_chain_take_steps_in_proportion_to_its_length(pool_on, monkeypatch):
    monkeypatch.setattr("vllm_kvplug.storage.load.BATCH_BYTES", 1)
    monkeypatch.setattr("vllm_kvplug.storage.writer._BATCH_BYTES", 1)
    scope = scope_of(chunk_bytes=100, needs_point=False)

    def lines_run(pool, work):
        """On the pool's thread."""
        lines = 0

        def count(frame, event, _):
            nonlocal lines
            lines += 1
            return count if "vllm_kvplug" in frame.f_code.co_filename else None

        pool.on_loop(lambda: sys.settrace(count))
        work()
        pool.run(pool.tiering.drain(60))
        pool.on_loop(lambda: sys.settrace(None))
        return lines

    def lines_per_chunk(chunks):
        chain, first = chain_of("long", chunks), pool_on(tier := DictTier())
        writer, reader = first.talker(scope), pool_on(DictTier(stored=tier.stored))
        lease = writer.call(Reserve(chain, 0, [], writer.parts)).lease
        stored = lines_run(first, lambda: writer.call(Commit(lease)))
        loaded = lines_run(reader, lambda: reader.talker(scope).call(Fetch(chain, None, 60)))
        assert reader.stats().entries == chunks
        return stored / chunks, loaded / chunks

    for short, long in zip(lines_per_chunk(64), lines_per_chunk(512), strict=True):
        assert long < 1.2 * short
