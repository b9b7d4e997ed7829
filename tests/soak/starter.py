"""A `pool_command` that leaves no pool behind, not even one that a killed client was starting."""

import contextlib
import fcntl
import shlex

from tests.support.pools import KVPLUG, wait_until
from vllm_kvplug.client.admin import stop_pool
from vllm_kvplug.errors import PoolError


@contextlib.contextmanager
def starter(place):
    """Every process that it starts holds a shared lock on it."""
    script = place.folder / "kvplug"
    run = f'exec {shlex.join(KVPLUG)} "$@"'
    script.write_text(f'#!/bin/sh\nexec 9< "$0" && flock --shared 9 && [ -e "$0" ] && {run}\n')
    script.chmod(0o700)

    def all_ended():
        with contextlib.suppress(BlockingIOError, PoolError):
            stop_pool(place.socket)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True

    with script.open() as lock:
        try:
            yield script
        finally:
            script.unlink()
            wait_until(all_ended)
