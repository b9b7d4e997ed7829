"""`kvplug bench tier tcp://...`."""

import json
import subprocess

import pytest

from tests.support.pools import KVPLUG
from vllm_kvplug.cli.bench.peer_speed import time_rounds
from vllm_kvplug.errors import TierError
from vllm_kvplug.storage.peer import source as peering


@pytest.mark.slow
def test_it_needs_no_secret_and_prints_every_figure(monkeypatch):
    monkeypatch.delenv("KVPLUG_PEER_SECRET")
    command = [*KVPLUG, "bench", "tier", "tcp://127.0.0.1:0", "--json"]
    command += ["--records", "3", "--record-size", "64KiB"]
    figures = json.loads(subprocess.check_output(command))
    assert [figures.pop(name) for name in ("record_bytes", "records")] == [65_536, 3]
    assert figures.pop("tier") == "tcp://127.0.0.1:0"
    assert figures.keys() == {
        *("socket_gb_per_s", "four_sockets_gb_per_s", "first_get_gb_per_s", "get_gb_per_s"),
        *("first_get_vs_socket", "get_vs_socket", "get_vs_four_sockets"),
    }
    assert min(figures.values()) > 0


def test_a_load_that_fails_its_checksums_is_not_timed(monkeypatch):
    monkeypatch.setattr(peering, "seal", lambda view, record: None)
    with pytest.raises(TierError, match="did not return every record"):
        time_rounds("tcp://127.0.0.1:0", 65_536, 3, rounds=1)
