import json
import shlex
import sys

import pytest

from vllm_kvplug.cli.main import main


class Command:
    """`kvplug`, in this process. Strings are split as a shell would; paths are taken whole."""

    def __init__(self, monkeypatch, capsys):
        self._monkeypatch, self._capsys = monkeypatch, capsys

    def text(self, *words):
        status, out, err = self._run(words)
        assert (status, err) == (0, "")
        return out

    def json(self, *words):
        return json.loads(self.text(*words, "--json"))

    def refusal(self, *words):
        """The one line that a user's mistake gets."""
        status, out, err = self._run(words)
        assert (status, out) == (2, "")
        (line,) = err.splitlines()
        return line.removeprefix("kvplug: ")

    def _run(self, words):
        split = (shlex.split(word) if isinstance(word, str) else [str(word)] for word in words)
        self._monkeypatch.setattr(sys, "argv", ["kvplug", *(w for each in split for w in each)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *self._capsys.readouterr()


@pytest.fixture
def kvplug(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    return Command(monkeypatch, capsys)


@pytest.fixture
def save(tmp_path):
    """Write bytes, text or JSON to a file."""

    def save(name, content):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save
