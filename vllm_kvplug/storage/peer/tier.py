"""The tcp:// and rdma:// tiers: what another pool holds in its memory."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar
from urllib.parse import urlsplit

from vllm_kvplug.config.address import Address
from vllm_kvplug.config.urls import PORT_OPTIONS, url_options
from vllm_kvplug.errors import TierError
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.rpc.blocking import deadline_in
from vllm_kvplug.storage.peer.handshake import peer_secret
from vllm_kvplug.storage.peer.protocol import IDLE_S, MAX_BATCH, SwapDirectory
from vllm_kvplug.storage.peer.rdma import start_driver
from vllm_kvplug.storage.peer.reader import Reader
from vllm_kvplug.storage.tier import Memory, Record, RecordId, Tier

Item = TypeVar("Item")
Result = TypeVar("Result")


def open_tier(url: str, memory: Memory) -> Tier:
    return PeerTier(url, memory)


class PeerTier(Tier):
    """Each call has a connection to itself, so a lookup never waits behind a transfer."""

    writable = False

    def __init__(self, url: str, memory: Memory, idle_s: float = IDLE_S) -> None:
        scheme = urlsplit(url).scheme
        rdma = scheme == "rdma"
        options = url_options(url, *(PORT_OPTIONS if rdma else ()))
        self._address = Address.of(url)
        self.name = f"{scheme}://{self._address}"
        self._secret = peer_secret()
        self._memory = memory
        self._driver = start_driver(memory, options) if rdma else None
        self._idle_since: dict[Reader, float] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._reap, args=(idle_s,), daemon=True).start()

    def exists(self, ids: Sequence[RecordId], timeout_s: float) -> list[bool]:
        return list(self._in_batches(Reader.exists, ids, deadline_in(timeout_s)))

    def get(self, records: Sequence[Record], timeout_s: float) -> list[bool]:
        return list(self.get_each(records, timeout_s))

    def get_each(self, records: Sequence[Record], timeout_s: float) -> Iterator[bool]:
        return self._in_batches(Reader.get, records, deadline_in(timeout_s))

    def put(self, records: Sequence[Record], timeout_s: float) -> list[bool]:
        return [False] * len(records)

    def discard(self, ids: Sequence[RecordId], timeout_s: float) -> None:
        """A peer's memory is its own."""

    def swap_clears(self, log: bytes, timeout_s: float) -> bytes:
        (theirs,) = self._in_batches(Reader.swap_clears, [log], deadline_in(timeout_s))
        return theirs

    def swap_directory(self, model: Key, encoded: bytes, timeout_s: float) -> bytes:
        ours = SwapDirectory(model, encoded)
        (theirs,) = self._in_batches(Reader.swap_directories, [ours], deadline_in(timeout_s))
        return theirs

    def end_hand_over(self, key: Key, timeout_s: float) -> None:
        list(self._in_batches(Reader.end_hand_overs, [key], deadline_in(timeout_s)))

    def close(self) -> None:
        self._closed.set()
        if self._driver:
            self._driver.close()
        self._close_idle(0.0)

    def _in_batches(
        self,
        method: Callable[[Reader, Sequence[Item], float], Iterable[Result]],
        items: Sequence[Item],
        deadline: float,
    ) -> Iterator[Result]:
        if not items:
            return
        reader = None
        try:
            reader = self._take(deadline)
            for at in range(0, len(items), MAX_BATCH):
                yield from method(reader, items[at : at + MAX_BATCH], deadline)
        except (OSError, TierError) as error:
            if reader:
                reader.close()
            raise TierError(str(error)) from error
        with self._lock:
            self._idle_since[reader] = time.monotonic()
        if self._closed.is_set():
            self._close_idle(0.0)

    def _take(self, deadline: float) -> Reader:
        while True:
            with self._lock:
                if not self._idle_since:
                    break
                reader, _ = self._idle_since.popitem()
            if reader.usable:
                return reader
            reader.close()
        return Reader(self._address, self._secret, self._memory.view, self._driver, deadline)

    def _reap(self, idle_s: float) -> None:
        while not self._closed.wait(idle_s / 2):
            self._close_idle(idle_s)

    def _close_idle(self, idle_s: float) -> None:
        with self._lock:
            latest = time.monotonic() - idle_s
            readers = [reader for reader, since in self._idle_since.items() if since <= latest]
            for reader in readers:
                del self._idle_since[reader]
        for reader in readers:
            reader.close()
