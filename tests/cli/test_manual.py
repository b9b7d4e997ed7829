"""The pages on configuration and operations agree with the code."""

import re
import tomllib
from pathlib import Path

import msgspec.inspect
import pytest

from tests.support.metrics import pool_samples, vllm_samples
from vllm_kvplug.config import parsers, toml_file
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.daemon import limits
from vllm_kvplug.prefix import entries
from vllm_kvplug.rpc import protocol
from vllm_kvplug.sizes import parse_size

DOCS = Path(__file__).parents[2] / "docs"
CONFIGURATION = (DOCS / "configuration.md").read_text()
OPERATIONS = (DOCS / "operations.md").read_text()


def test_every_setting_has_a_row_and_the_sample_file_is_valid():
    rows = set(re.findall(r"^\| `([a-z_]+)` \|", CONFIGURATION, re.MULTILINE))
    assert rows == set(Settings.__struct_fields__)
    (sample,) = re.findall(r"```toml\n(.*?)```", CONFIGURATION, re.DOTALL)
    assert Settings.parse(tomllib.loads(sample)).lookup_timeout == 0.5


def test_the_stated_limits_are_the_real_ones():
    stated = re.findall(r"\| (\d.*) \|$", OPERATIONS.partition("## Limits")[2], re.MULTILINE)
    name = msgspec.inspect.type_info(entries.Scope).fields[0].type
    assert list(map(parse_size, stated)) == [
        *(protocol.MAX_MESSAGE_BYTES, entries.MAX_KEYS, limits.MAX_SLOTS, entries.MAX_OBJECT_BYTES),
        *(entries.MAX_PARTS, name.max_length, limits.MAX_CONNECTIONS, limits.MAX_LEASES),
        *(limits.MAX_WAITING_REQUESTS, toml_file.MAX_CONFIG_BYTES, parsers.MAX_SOCKET_PATH_BYTES),
    ]


@pytest.mark.parametrize(
    ("prefix", "samples"),
    [("kvplug_", pool_samples), pytest.param("vllm:", vllm_samples, marks=pytest.mark.slow)],
)
def test_the_metrics_exist(prefix, samples):
    named = set(re.findall(rf"`({prefix}\w+)`", OPERATIONS))
    assert named
    assert named <= samples().keys()
