"""A listener's source with no pool behind it, and a cable that can be cut."""

import contextlib
import socket
import threading


class ShelfSource:
    """Offers the records in `records`, which are on `shelf` and sealed."""

    def __init__(self, shelf):
        self.shelf, self.memory = shelf, shelf.memory
        self.records, self.asked, self.pins = {}, [], []

    def add(self, name, payload_bytes, pieces=1):
        record = self.shelf.sealed(name, payload_bytes, pieces)
        self.records[record.id] = record
        return record

    def exists(self, ids):
        self.asked += ids
        return [id in self.records for id in ids]

    @contextlib.contextmanager
    def pinned(self, ids):
        self.asked += ids
        self.pins.append(ids)
        try:
            yield [self.records.get(id) for id in ids]
        finally:
            self.pins.remove(ids)

    def seal(self, record):
        pass


class Cable:
    """A TCP relay to a loopback port. `tap(data, upstream)` sees each piece before it passes,
    and returns bytes to replace it, or False to swallow it and all that follows that way."""

    def __init__(self, port):
        self.tap = lambda data, upstream: True
        self._target = ("127.0.0.1", port)
        self._server = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._server]
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for end in self._sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def _accept(self):
        while True:
            try:
                near = self._server.accept()[0]
            except OSError:
                return
            far = socket.socket()
            self._sockets += [near, far]
            far.connect_ex(self._target)
            for ends in ((near, far, True), (far, near, False)):
                threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target, upstream):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if (verdict := self.tap(data, upstream)) is False:
                    return
                target.sendall(verdict if isinstance(verdict, bytes) else data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
