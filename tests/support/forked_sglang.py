"""An `sglang serve` forked from a process that has only imported SGLang."""

import functools
import json
import os
import subprocess

import psutil

from tests.support.pools import wait_until
from tests.support.sglang_server import BIN, ENVIRONMENT, ROOT, SglangServer


class ForkedSglang(SglangServer):
    def _start(self, command, env):
        parent = preloaded()
        print(json.dumps([command, env, self._log.name]), file=parent.stdin, flush=True)
        return _Fork(int(parent.stdout.readline()))


@functools.cache
def preloaded():
    command = [BIN / "python", "-m", "tests.support.sglang_preloaded"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    parent = subprocess.Popen(command, env=os.environ | ENVIRONMENT, cwd=ROOT, **pipes)
    assert parent.stdout.readline() == "ready\n"
    return parent


class _Fork(psutil.Process):
    """With the methods of a `Popen`. Once dead, it stays a zombie until its parent ends."""

    def poll(self):
        return None if self.is_running() and self.status() != psutil.STATUS_ZOMBIE else 1

    def wait(self):
        wait_until(self.poll)
