"""A real pool process on a private socket."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from vllm_kvplug.client.admin import read_stats, stop_pool
from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.config.settings import Settings


def kvplug_after(prelude):
    """The real command, in a process that `prelude` has changed."""
    return (sys.executable, "-c", f"{prelude}\nimport vllm_kvplug.__main__")


KVPLUG = (sys.executable, "-m", "vllm_kvplug")
NEWER_KVPLUG = kvplug_after("import vllm_kvplug.rpc.protocol as p; p.PROTOCOL_VERSION += 1")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, timeout_s=60.0):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


class PoolProcess:
    """`with PoolProcess("--storage", url, size="64MiB") as pool:` runs `kvplug serve`.

    With `start=False` it is only a private socket, and a pool that a client starts there is
    stopped at the end too. `env` is added to the environment.
    """

    def __init__(self, *flags, size="64MiB", env=None, command=KVPLUG, start=True):
        self.folder = Path(tempfile.mkdtemp(prefix="kvp"))
        self.socket = self.folder / "pool.sock"
        self.settings = self.settings_with()
        self._command = [*command, "serve", "--json", "--socket", self.socket, "--pool-size", size]
        self._command += flags
        self._env = os.environ | (env or {})
        self._process = None
        self._clients = []
        if start:
            try:
                self.start()
            except BaseException:
                self.close()
                raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def pid(self):
        return self._process.pid

    @property
    def log(self):
        return (self.folder / "serve.log").read_text()

    def settings_with(self, **settings):
        """Settings for this pool. They start no other, and are patient with a loaded machine."""
        ours = {"socket": self.socket, "autostart": False, "pool_timeout": 30, "lookup_timeout": 30}
        return Settings.parse(ours | settings)

    def client(self, scope, **settings):
        """A connected client with the memory mapped, closed with the pool."""
        client = PoolClient(self.settings_with(**settings), scope, map_memory=True)
        self._clients.append(client)
        client.connect()
        return client

    def stats(self):
        return read_stats(self.socket, timeout_s=60)

    def start(self):
        with (self.folder / "serve.log").open("a") as log:
            self._process = subprocess.Popen(
                list(map(str, self._command)), stdout=subprocess.PIPE, stderr=log, env=self._env
            )
        for line in self._process.stdout:
            if b'"size_bytes"' in line:
                return
        raise RuntimeError(f"the pool did not start:\n{self.log}")

    def wait(self):
        """The exit status of the process that was started."""
        return self._process.wait(60)

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process.stdout.close()

    def restart(self):
        self.kill()
        self.start()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def close(self):
        for client in self._clients:
            client.close()
        self.kill()
        stop_pool(self.socket)
        shutil.rmtree(self.folder)
