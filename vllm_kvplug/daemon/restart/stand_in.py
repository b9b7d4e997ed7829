"""What `kvplug serve` turns into after a restart, so that its pid lives as long as the pool.

systemd, a container runtime and a shell all take that process's end for the pool's. It passes
signals on to the pool's latest process, and exits with that one's status.
"""

import contextlib
import os
import signal
import sys
from types import FrameType
from typing import NoReturn

from vllm_kvplug.shm.linux import become_subreaper, sealed_memfd

COMMAND = [sys.executable, "-P", "-m", "vllm_kvplug.daemon.restart.stand_in"]
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_PID_BYTES = 16


def new_pid_file() -> int:
    return sealed_memfd("pool pid", _PID_BYTES)


def name_pool(pid_fd: int, pid: int) -> None:
    """Tell the stand-in which process is the pool now. Each pool passes `pid_fd` to the next."""
    os.pwrite(pid_fd, str(pid).ljust(_PID_BYTES).encode(), 0)


def become(command: list[str], pid_fd: int) -> NoReturn:
    """Replace this process's program, which also ends its threads and frees its index."""
    become_subreaper()
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # Until there are handlers again.
    os.set_inheritable(pid_fd, True)
    os.execv(command[0], [*command, str(pid_fd)])


def pass_signals_on(pid_fd: int) -> None:
    def pass_on(number: int, _: FrameType | None) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(_pool_pid(pid_fd), number)

    for number in _SIGNALS:
        signal.signal(number, pass_on)


def _pool_pid(pid_fd: int) -> int:
    return int(os.pread(pid_fd, _PID_BYTES, 0))


def _main(pid_fd: int) -> int:
    pass_signals_on(pid_fd)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    while (ended := os.wait())[0] != _pool_pid(pid_fd):
        pass
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status  # As a shell reports a signal.


if __name__ == "__main__":
    sys.exit(_main(int(sys.argv[1])))
