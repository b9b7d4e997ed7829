"""A real server's metrics and KV events say what its requests reused and stored."""

import itertools

import msgspec
import pytest
import zmq
from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored, KVEventBatch

from tests.engine.turns import next_turn, plug
from tests.support.pools import PoolProcess, wait_until
from tests.support.vllm_server import tokens

pytestmark = pytest.mark.engine


class Subscriber:
    """Keeps what a router would know of the pool: each block's tokens, by group and hash."""

    def __init__(self, endpoint):
        self.socket = zmq.Context.instance().socket(zmq.SUB)
        self.socket.subscribe("")
        self.socket.connect(endpoint)
        self.blocks, self.own_hashes, self.batches = {}, set(), 0

    def update(self):
        while self.socket.poll(0):
            self.batches += 1
            batch = msgspec.msgpack.decode(self.socket.recv_multipart()[-1], type=KVEventBatch)
            for event in batch.events:
                self._apply(event)
        return self

    def _apply(self, event):
        if isinstance(event, BlockStored) and event.medium != MEDIUM_CPU:
            self.own_hashes.update((event.group_idx, each) for each in event.block_hashes)
        elif isinstance(event, BlockStored):
            size = event.block_size
            for index, block_hash in enumerate(event.block_hashes):
                token_ids = event.token_ids[index * size : (index + 1) * size]
                self.blocks[event.group_idx, block_hash] = token_ids
        elif isinstance(event, BlockRemoved) and event.medium == MEDIUM_CPU:
            for block_hash in event.block_hashes:
                self.blocks.pop((event.group_idx, block_hash), None)

    @property
    def tokens(self):
        return [token for block in self.update().blocks.values() for token in block]


def test_metrics_equal_what_requests_reused_and_stored(engine, pool):
    wanted = {
        "end": ("hit_tokens", {"tier": "pool", "kind": "end"}),
        "boundary": ("hit_tokens", {"tier": "pool", "kind": "boundary"}),
        "hits": ("hits", {}),
        "misses": ("misses", {"cause": "not_stored"}),
        "stored": ("bytes", {"direction": "store"}),
        "loaded": ("bytes", {"direction": "load"}),
    }

    def scrape():
        return {
            k: engine.metric(f"vllm:kvplug_{name}_total", **at) for k, (name, at) in wanted.items()
        }

    before, pool_before = scrape(), pool.stats().counters
    first = engine.complete(tokens(1500, "watched"), 20)
    engine.forget()
    second = engine.complete(next_turn(first))
    engine.forget()
    resend = engine.complete(first.prompt)
    engine.forget()
    boundary = max(1280, 1500 - 1500 % engine.block_tokens)  # The last chunk or block.
    assert (second.reused, resend.reused) == (1519, boundary)

    counters = pool.stats().counters
    expected = {
        "end": second.reused,
        "boundary": resend.reused,
        "hits": 2,
        "misses": 1,
        "stored": counters.stored_bytes - pool_before.stored_bytes,
        "loaded": counters.loaded_bytes - pool_before.loaded_bytes,
    }
    wait_until(lambda: scrape()["stored"] - before["stored"] >= expected["stored"])
    assert {name: value - before[name] for name, value in scrape().items()} == expected
    wait_until(lambda: "kvplug hit_tokens pool end=" in engine.log)


def test_events_follow_what_the_pool_holds_under_the_engines_own_hashes(engines):
    engine, subscriber = engines[0], Subscriber(engines[0].events_endpoint)
    with PoolProcess(size="4MiB") as pool, subscriber.socket:
        plug(engine, pool)
        wait_until(
            lambda: engine.forget() or (engine.complete([11], 1) and subscriber.update().batches)
        )

        prompt = tokens(1600, "announced")
        engine.complete(prompt, 1)
        whole_blocks = 1536 - 1536 % engine.block_tokens
        wait_until(lambda: len(subscriber.tokens) >= whole_blocks)
        assert subscriber.tokens == prompt[:whole_blocks]
        announced = set(subscriber.blocks)
        assert announced <= subscriber.own_hashes

        def crowd_it_out():
            engine.complete(tokens(1600, next(seeds)), 1)
            return announced.isdisjoint(subscriber.update().blocks)

        seeds = itertools.count()
        wait_until(crowd_it_out, 120)
        # A hybrid's blocks are withdrawn with its resume points, before its six chunks have gone.
        assert crowd_it_out()
        wait_until(lambda: engine.metric("vllm:kvplug_evictions_total") >= 6)
