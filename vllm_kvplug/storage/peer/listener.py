"""The server behind `kvplug serve --listen`: a thread for each connection."""

import logging
import socket
import threading
from urllib.parse import urlsplit

from vllm_kvplug.config.address import Address, listen_url
from vllm_kvplug.config.urls import PORT_OPTIONS, url_options
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.rpc.blocking import Channel, deadline_in
from vllm_kvplug.storage.driver.process import Driver
from vllm_kvplug.storage.peer import handshake
from vllm_kvplug.storage.peer.rdma import start_driver
from vllm_kvplug.storage.peer.session import ReaderSession, Source, refuse
from vllm_kvplug.storage.tier import Memory

logger = logging.getLogger(__name__)

HANDSHAKE_S = 5.0
MAX_HANDSHAKES = 64
"""Connections that have yet to prove the secret. One more displaces the oldest."""
MAX_READERS = 256


class Listener:
    """Offers `source` to tcp:// readers, and to rdma:// readers as `listen` says.

    With rdma://HOST:PORT it must, with tcp://HOST:PORT it does not, and with a bare HOST:PORT it
    does if this host can.
    """

    def __init__(self, listen: str, source: Source) -> None:
        url = listen_url(listen)
        self._source, self._secret = source, handshake.peer_secret()
        self._socket = _bind(Address.of(url))
        self.address = Address(*self._socket.getsockname()[:2])
        try:
            self._rdma = _offer_rdma(url, source.memory)
        except ConfigError:
            self._socket.close()
            raise
        self._handshaking: dict[Channel, None] = {}
        self._readers: set[Channel] = set()
        self._threads: set[threading.Thread] = set()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()
        how = f"TCP only ({self._rdma})" if isinstance(self._rdma, str) else "TCP and RDMA"
        logger.info("listening for peers on %s: %s", self.address, how)

    @property
    def readers(self) -> int:
        return len(self._readers)

    def close(self) -> None:
        """Waits until every pin is released."""
        self._closed.set()
        self._socket.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._socket.close()
        with self._lock:
            for channel in (*self._handshaking, *self._readers):
                channel.interrupt()
            threads = list(self._threads)
        if isinstance(self._rdma, Driver):
            self._rdma.close()
        for thread in threads:
            thread.join()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                channel = Channel(self._socket.accept()[0])
            except OSError:  # Closed, or out of descriptors for now.
                self._closed.wait(0.05)
                continue
            thread = threading.Thread(target=self._serve, args=(channel,), daemon=True)
            with self._lock:
                if len(self._handshaking) == MAX_HANDSHAKES:
                    oldest = next(iter(self._handshaking))
                    del self._handshaking[oldest]
                    oldest.interrupt()
                self._handshaking[channel] = None
                self._threads.add(thread)
            try:
                thread.start()
            except RuntimeError:  # Out of threads for now.
                self._dismiss(channel, thread)

    def _serve(self, channel: Channel) -> None:
        try:
            handshake.admit(channel, self._secret, deadline_in(HANDSHAKE_S))
            with self._lock:
                self._handshaking.pop(channel, None)
                self._readers.add(channel)
                full = len(self._readers) > MAX_READERS
            if full:
                refuse(channel, f"it is at its limit of {MAX_READERS} readers")
            else:
                ReaderSession(channel, self._source, self._rdma).serve()
        except OSError as error:
            # Anyone can cause this, so it must not be able to fill the log.
            logger.debug("a peer's connection ended: %s", error)
        finally:
            self._dismiss(channel, threading.current_thread())

    def _dismiss(self, channel: Channel, thread: threading.Thread) -> None:
        with self._lock:
            self._handshaking.pop(channel, None)
            self._readers.discard(channel)
            self._threads.discard(thread)
        channel.close()


def _bind(address: Address) -> socket.socket:
    try:
        family, *_, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        return socket.create_server(resolved, family=family, backlog=MAX_READERS)
    except OSError as error:
        raise ConfigError(f"cannot listen on {address}: {error.strerror}") from error


def _offer_rdma(url: str, memory: Memory) -> Driver | str:
    scheme = urlsplit(url).scheme
    if scheme == "tcp":
        return "it listens with tcp://"
    try:
        return start_driver(memory, url_options(url, *PORT_OPTIONS))
    except ConfigError as error:
        if scheme == "rdma":
            raise
        return str(error)
