"""A socket that stays put while pools come and go behind it, and that can trip on a message.

An engine takes long to start, so tests share one and plug a fresh pool in. A trip puts a fault
at an exact stage of a transfer, which no timer could.
"""

import contextlib
import os
import select
import shutil
import socket
import tempfile
import threading
from pathlib import Path

import msgspec


class Switchboard:
    def __init__(self):
        self.socket = Path(tempfile.mkdtemp(prefix="kvp")) / "pool.sock"
        self.pool = None
        self._trips = {}
        self._listener = socket.create_server(str(self.socket), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        shutil.rmtree(self.socket.parent)

    def trip(self, message_type, action, deliver=True):
        """Hold back the next such message until `action()` has run. Returns an event for that."""
        done = threading.Event()
        self._trips[msgspec.msgpack.encode(message_type.__name__)] = action, deliver, done
        return done

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                engine, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[engine], daemon=True).start()

    def _relay(self, engine):
        with engine, socket.socket(socket.AF_UNIX) as pool, contextlib.suppress(OSError):
            pool.connect(str(self.pool.socket) if self.pool else "")
            while True:
                source = select.select([engine, pool], [], [])[0][0]
                data, fds, _, _ = socket.recv_fds(source, 1 << 16, 2)
                if not data:
                    return
                if source is engine and not self._passes_trips(data):
                    continue
                target = pool if source is engine else engine
                target.sendall(data[socket.send_fds(target, [data], fds) :])
                for fd in fds:
                    os.close(fd)

    def _passes_trips(self, data):
        for tag in list(self._trips):
            if tag in data and (trip := self._trips.pop(tag, None)):
                action, deliver, done = trip
                action()
                done.set()
                return deliver
        return True
