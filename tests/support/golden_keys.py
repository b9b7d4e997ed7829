"""Holds what a deployment writes to a disk tier against what the first release wrote.

The golden files come from running these tests on commit 7969120. If one fails, users' records are
orphaned. Only an upgrade of an engine or of transformers, or a change to a test's own model,
excuses that. Then run the failing test on the last release's `vllm_kvplug`, and copy in the file
that it names.
"""

import json
import struct
from pathlib import Path

import pytest
from blake3 import blake3

from tests.support.conversations import drained
from tests.support.pools import PoolProcess, wait_until

_POOL_PYTHON = Path(__file__).parents[2] / ".venv-lmcache" / "bin" / "python"
_HEADER = struct.Struct("<20xI24x32s400s32x")
_POINT_KINDS = ("@boundary", "@branch", "@end")
_DIRECTORY = "@tilings"
"""The label of a model's list of deployments, which is no entry's record."""


def prompt(count):
    return [10 + index * 37 % 2000 for index in range(count)]


class DiskPool(PoolProcess):
    """A pool with a disk tier, which is read as docs/formats.md describes it."""

    def __init__(self, folder, **options):
        if not _POOL_PYTHON.exists():
            pytest.skip("the disk tier needs LMCache: make setup")
        self._tier, self._checked = folder, set()
        command = _POOL_PYTHON, "-m", "vllm_kvplug"
        super().__init__("--storage", f"lmcache+fs://{folder}", command=command, **options)

    def assert_stored_as_released(self, golden_file, name):
        """The records since the last call have the release's chunk keys, and no other label.

        Resume points may lie anywhere, or nowhere: the root covers their shards' labels too.
        """
        wait_until(lambda: drained(self.stats()))
        records = set(self._records()) - self._checked
        self._checked |= records
        keys = {key.hex() for key, _ in records}
        labels = sorted({label for _, label in records})
        chunks = sorted({key.hex() for key, _ in records if not self._is_point(key)})
        seen = self._tier / f"seen-{name}.json"
        seen.write_text(json.dumps({name: {"labels": labels, "chunks": chunks}}, indent=2))

        golden = json.loads(golden_file.read_text()).get(name)
        advice = f"see {__name__}. This run's values are in {seen}"
        assert golden, f"{golden_file} has no {name}: {advice}"
        new_labels = set(labels) - set(golden["labels"])
        assert not new_labels, f"the release has no label {new_labels}: {advice}"
        assert golden["chunks"]
        assert keys >= set(golden["chunks"]), f"the chunks' keys have changed: {advice}"

    def _records(self):
        for path in self._tier.glob("kvplug/*.data"):
            with path.open("rb") as file:
                header = file.read(_HEADER.size)
            if len(header) == _HEADER.size:  # A marker is shorter.
                label_bytes, key, padded = _HEADER.unpack(header)
                label = padded[:label_bytes].decode()
                assert path == self._path(key, label)
                if label != _DIRECTORY:
                    yield key, label

    def _is_point(self, key):
        return any(self._path(key, kind).exists() for kind in _POINT_KINDS)

    def _path(self, key, label):
        name = blake3(b"record" + key + label.encode()).hexdigest()
        return self._tier / "kvplug" / f"kvplug@0x00000000@0@{name}.data"
