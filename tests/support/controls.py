"""Damage to a pool's memory, for controls: a check that passes with it proves nothing."""

from contextlib import contextmanager

import numpy as np


def memory_of(pool):
    return np.frombuffer(pool.client(None).memory.view, np.uint64)


@contextmanager
def zeroed(memory, where=slice(None)):
    saved = memory[where].copy()
    memory[where] = 0
    try:
        yield
    finally:
        memory[where] = saved


def written_by(action, memory):
    """The indices of the words that `action()` changes."""
    before = memory.copy()
    action()
    return np.flatnonzero(memory != before)
