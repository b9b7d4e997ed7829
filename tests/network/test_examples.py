"""The examples of several hosts are valid, and fit each other."""

import json
import re
from pathlib import Path

import pytest

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.storage.mooncake.tier import MooncakeOptions

EXAMPLES = Path(__file__).parents[2] / "examples"


def settings(name):
    return Settings.parse({"config": EXAMPLES / name})


def test_the_decode_host_reads_where_the_prefill_host_listens():
    prefill, decode = (settings(f"prefill_decode/{name}.toml") for name in ("prefill", "decode"))
    assert decode.storage == (prefill.listen,)


@pytest.mark.parametrize(("name", "lent_gib"), [("engine_host", 512), ("memory_host", 1024)])
def test_a_clusters_hosts_join_the_master_that_the_example_starts(name, lent_gib):
    text = (EXAMPLES / "mooncake_cluster/engine_host.toml").read_text()
    host, port = re.search(r"--rpc_address=(\S+) --rpc_port=(\d+)", text).groups()
    (options,) = map(MooncakeOptions.of, settings(f"mooncake_cluster/{name}.toml").storage)
    assert (options.master, options.segment_bytes) == ((host, int(port)), lent_gib << 30)


@pytest.mark.parametrize(
    "name",
    [
        "prefill_decode/prefill.toml",
        "prefill_decode/decode.toml",
        "mooncake_cluster/engine_host.toml",
    ],
)
def test_an_engines_command_gives_it_its_pools_settings(monkeypatch, name):
    monkeypatch.chdir((EXAMPLES / name).parent)
    comments = (EXAMPLES / name).read_text().replace("\n#", "")
    config = json.loads(re.search(r"--kv-transfer-config '(.*?)'", comments)[1])
    assert Settings.parse(config["kv_connector_extra_config"]) == settings(name)
