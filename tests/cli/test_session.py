"""An operator's session. `make test-pythons` runs it on each Python, with no engine or torch."""

import json
from pathlib import Path

import pytest

import vllm_kvplug
from tests.support.commands import free_address, kvplug, scrape
from tests.support.pools import PoolProcess
from tests.support.prompts import HYBRID, Prompt

pytestmark = pytest.mark.slow


def test_a_pool_is_started_used_watched_checked_and_stopped():
    with PoolProcess(start=False) as place:

        def ask(*arguments):
            ended = kvplug(*arguments, "--json", env={"KVPLUG_SOCKET": str(place.socket)})
            assert (ended.returncode, ended.stderr) == (0, "")
            return json.loads(ended.stdout)

        address, prompt = free_address(), Prompt.numbered(1)
        client = place.client(HYBRID, autostart=True, pool_size="4MiB", metrics=address)
        prompt.store(client)
        assert prompt.load(client)
        assert ask("stats")["counters"]["hit_tokens"] == 69
        assert scrape(address)["kvplug_pool_hits_total", "end"] == 1
        assert ask("doctor")["ok"]
        assert ask("plan", "kimi-k3", "--tp", 8, "--dcp", 8)["chunk_tokens"] == 1536
        assert ask("stop") == {"socket": str(place.socket), "stopped": True}
        assert not place.socket.exists()


def test_every_module_compiles():
    paths = list(Path(vllm_kvplug.__file__).parent.rglob("*.py"))
    assert [compile(path.read_bytes(), path, "exec") for path in paths]
