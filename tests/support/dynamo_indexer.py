"""Dynamo's real KV indexer, in this process, fed a rig engine's KV events over ZMQ."""

import asyncio
import itertools
import os
import time

import msgspec
import zmq

os.environ.setdefault("DYN_LOG", "error")

from dynamo._core import SelectionService
from dynamo.vllm.cache_info import select_main_attention_block_size
from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_GPU, BlockStored, KVEventBatch

from tests.support.pools import wait_until


class DynamoIndexer:
    """Subscribes to `engine` as Dynamo's worker does, at the block size that Dynamo chooses.

    Dynamo's score for host memory includes the blocks on the GPU, so by default it is not told of
    those. It then also knows no group's kind from them, like a router that has started late.
    """

    def __init__(self, engine, sees_gpu=False):
        self._sees_gpu = sees_gpu
        self.block_tokens = select_main_attention_block_size(
            engine.core.get_kv_cache_group_metadata(), engine.config.cache_config.block_size
        )
        self.events = []
        self._sequence = itertools.count()
        self._loop = asyncio.new_event_loop()
        self._socket = zmq.Context.instance().socket(zmq.XPUB)
        port = self._socket.bind_to_random_port("tcp://127.0.0.1")
        self._service = SelectionService(indexer_threads=1)
        self._call(
            self._service.upsert_worker,
            worker_id=1,
            endpoint=f"http://127.0.0.1:{port}",
            kv_events_endpoint=f"tcp://127.0.0.1:{port}",
            block_size=self.block_tokens,
            max_num_batched_tokens=engine.config.scheduler_config.max_num_batched_tokens,
        )
        assert self._socket.poll(60_000), "Dynamo did not subscribe"
        engine.scheduler.kv_event_publisher.publish = self._take

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._service.shutdown()
        self._socket.close(linger=0)
        self._loop.close()

    def promised_tokens(self, prompt):
        """How much of `prompt` Dynamo takes to be in host memory, after all events so far."""
        # The indexer applies events in order, so a last block of our own tells when it has.
        sequence = next(self._sequence)
        marker = [1_000_000 + sequence] * self.block_tokens
        last = BlockStored([sequence + 1], None, marker, len(marker), None, MEDIUM_CPU, None)
        batch, self.events = KVEventBatch(time.time(), [*self.events, last], 0), []
        self._socket.send_multipart([b"", sequence.to_bytes(8), msgspec.msgpack.encode(batch)])
        wait_until(lambda: self._host_blocks(marker))
        return self._host_blocks(prompt) * self.block_tokens

    def _take(self, batch):
        for event in batch.events:
            if self._sees_gpu or getattr(event, "medium", None) != MEDIUM_GPU:
                self.events.append(event)

    def _host_blocks(self, prompt):
        scores = self._call(self._service.overlap_scores, token_ids=prompt)
        return sum(worker["host_pinned_blocks"] for worker in scores["workers"])

    def _call(self, method, **fields):
        async def call():
            return await method({"model_name": "rig", **fields})

        return self._loop.run_until_complete(call())
