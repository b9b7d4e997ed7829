"""A `vllm serve` forked from a process that has only imported vLLM. Imports are most of a start."""

import multiprocessing

from tests.support.vllm_server import VllmServer

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.support.vllm_preloaded"])


class ForkedVllm(VllmServer):
    def _start(self, command, env):
        return _Fork(target=_serve, args=(command, env, self._log.name))


class _Fork:
    """With the methods of a `Popen`."""

    def __init__(self, **work):
        self._process = _forks.Process(**work)
        self._process.start()
        self.pid, self.wait = self._process.pid, self._process.join

    def poll(self):
        return self._process.exitcode


def _serve(*arguments):
    from tests.support.vllm_preloaded import serve

    serve(*arguments)
