"""An engine's HTTP server, as a process group on loopback."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from tests.support.pools import wait_until


class ServerProcess:
    """Runs `command` until `ready_path` answers. `env` is added to the environment."""

    def __init__(self, command, port, env, ready_path):
        self._log = tempfile.NamedTemporaryFile("w+", prefix="engine", suffix=".log")  # noqa: SIM115
        self._process = self._start(list(map(str, command)), env)
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)
        try:
            wait_until(lambda: self._answers(ready_path), 600)
        except BaseException:
            self.kill()
            raise

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        if error_type:
            print(self.log[-8000:])
        self.kill()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def kill(self):
        if self._process.poll() is None:
            members = psutil.Process(self._process.pid).children(recursive=True)
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            wait_until(lambda: not any(map(_is_alive, members)))

    @contextmanager
    def frozen(self):
        os.killpg(self._process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self._process.pid, signal.SIGCONT)

    def _start(self, command, env):
        output = {"stdout": self._log, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, env=os.environ | env, start_new_session=True, **output)

    def _answers(self, path):
        if self._process.poll() is not None:
            raise RuntimeError(f"the server did not start:\n{self.log[-12000:]}")
        time.sleep(0.2)
        try:
            return self.http.get(path).is_success
        except httpx.TransportError:
            return False


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
