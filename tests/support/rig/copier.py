"""The real copier, with a gate and faults in front of it."""

import contextlib
import functools
import threading

from vllm_kvplug.errors import PoolError
from vllm_kvplug.transfer.copier import Copier
from vllm_kvplug.transfer.select import copier_for

_real_copier = functools.cache(copier_for)


class GatedCopier(Copier):
    def __init__(self, device):
        self._real = _real_copier(device)
        self.stores, self.loads = threading.Event(), threading.Event()
        """Copies wait while their gate is clear."""
        self.busy = set()
        """Holds "store" or "load" from a copy's arrival at the gate until its end."""
        self.loads_to_fail = 0
        self.open()

    def open(self):
        self.stores.set()
        self.loads.set()

    def prepare(self, memory):
        self._real.prepare(memory)

    def store(self, memory, copies, after=None):
        with self._through(self.stores, "store"):
            self._real.store(memory, copies, after)

    def load(self, memory, copies, blanks=(), after=None):
        with self._through(self.loads, "load"):
            if not self.loads_to_fail:
                return self._real.load(memory, copies, blanks, after)
            self.loads_to_fail -= 1
            other_groups = [copy for copy in copies if copy.pages is not copies[-1].pages]
            self._real.load(memory, other_groups, blanks, after)
            raise PoolError("one group was not loaded")

    @contextlib.contextmanager
    def _through(self, gate, name):
        self.busy.add(name)
        gate.wait()
        try:
            yield
        finally:
            self.busy.remove(name)
