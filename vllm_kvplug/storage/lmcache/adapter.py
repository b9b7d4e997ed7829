"""Blocking calls, from any number of threads, on one of LMCache's event-driven L2 adapters."""

import mmap
import os
import select
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.config import get_l2_adapter_config_class
from lmcache.v1.memory_management import BytesBufferMemoryObj

from vllm_kvplug.storage.tier import Memory

_CLOSE_TIMEOUT_S = 2.0
_MAX_KEYS = 10_000
_MAX_AGE_S = 600.0


class Adapter:
    """Calls raise `TimeoutError` after `timeout_s`, and leave LMCache's task running.

    The adapter closes when it is garbage-collected, so calls in flight outlive its replacement.
    """

    def __init__(self, table: Mapping[str, Any], memory: Memory) -> None:
        # Otherwise LMCache imports every adapter that sorts before this one, which takes seconds.
        with suppress(ImportError):
            import_module(f"lmcache.v1.distributed.l2_adapters.{table['type']}_l2_adapter")
        config = get_l2_adapter_config_class(table["type"]).from_dict(dict(table))
        pool = L1MemoryDesc(memory.address, memory.size_bytes, mmap.PAGESIZE)
        self._l2 = create_l2_adapter(config, pool)
        self._progress = threading.Condition()
        self._stored: dict[int, Any] = {}
        self._keys_seen: set[int] = set()
        self._made_at = time.monotonic()
        close_fd, write_fd = os.pipe()
        self._signal_close = weakref.finalize(self, os.close, write_fd)
        self._signal_close.atexit = False
        self._watcher = threading.Thread(
            target=_watch, args=(self._l2, self._progress, close_fd), name="lmcache", daemon=True
        )
        self._watcher.start()

    def close(self) -> None:
        self._signal_close()
        self._watcher.join(_CLOSE_TIMEOUT_S)

    @property
    def healthy(self) -> bool:
        """LMCache reports a failed call as a miss. Only this status tells the two apart."""
        status = self._l2.report_status()
        return bool(status["is_healthy"]) and not status.get("connection_failures")

    @property
    def due_for_replacement(self) -> bool:
        """Adapters cache every key without bound, and S3's keeps reporting expired objects."""
        return len(self._keys_seen) > _MAX_KEYS or time.monotonic() - self._made_at > _MAX_AGE_S

    def exists(self, keys: list[ObjectKey], timeout_s: float) -> list[bool]:
        task = self._l2.submit_lookup_and_lock_task(keys, {})
        bitmap = self._wait(lambda: self._l2.query_lookup_and_lock_result(task), timeout_s)
        found = [keys[index] for index in bitmap.get_indices_list()]
        self._l2.submit_unlock(found)
        self._note(found)
        return [bitmap.test(index) for index in range(len(keys))]

    def load(
        self, keys: list[ObjectKey], buffers: Sequence[memoryview], timeout_s: float | None
    ) -> list[bool]:
        objects = [BytesBufferMemoryObj(buffer) for buffer in buffers]
        task = self._l2.submit_load_task(keys, objects)
        bitmap = self._wait(lambda: self._l2.query_load_result(task), timeout_s)
        return [bitmap.test(index) for index in range(len(keys))]

    def store(
        self, keys: list[ObjectKey], buffers: Sequence[memoryview], timeout_s: float | None
    ) -> list[bool]:
        def result() -> Any:
            self._stored.update(self._l2.pop_completed_store_tasks())
            return self._stored.pop(task, None)

        self._note(keys)
        objects = [BytesBufferMemoryObj(buffer) for buffer in buffers]
        task = self._l2.submit_store_task(keys, objects)
        return [self._wait(result, timeout_s).is_successful()] * len(keys)

    def delete(self, keys: list[ObjectKey]) -> None:
        self._l2.delete(keys)

    def _note(self, keys: list[ObjectKey]) -> None:
        if not self.due_for_replacement:
            self._keys_seen.update(map(hash, keys))

    def _wait(self, result: Callable[[], Any], timeout_s: float | None) -> Any:
        with self._progress:
            # The result is wrapped in a list: an empty bitmap and a zero-byte store are falsy.
            done = self._progress.wait_for(
                lambda: [r] if (r := result()) is not None else [], timeout_s
            )
        if not done:
            raise TimeoutError(f"no answer within {timeout_s:g} s")
        return done[0]


def _watch(l2: Any, progress: threading.Condition, close_fd: int) -> None:
    """Wake the callers whenever a task ends. Close the adapter at EOF on `close_fd`."""
    poller = select.poll()
    for fd in (l2.get_store_event_fd(), l2.get_load_event_fd(), l2.get_lookup_and_lock_event_fd()):
        poller.register(fd, select.POLLIN)
    poller.register(close_fd, select.POLLIN)
    while close_fd not in (ready := dict(poller.poll())):
        for fd in ready:
            os.read(fd, 8)
        with progress:
            progress.notify_all()
    os.close(close_fd)
    l2.close()
