"""What the first release stored in whole blocks is still read, now that those blocks can be split.

The golden files come from running the writer below on commit 7969120: see `golden_keys`.
"""

import json
from pathlib import Path

import pytest

from tests.rig.test_golden_keys import cuda  # noqa: F401
from tests.support.conversations import drained
from tests.support.golden_keys import DiskPool, prompt
from tests.support.pools import wait_until
from tests.support.rig.blueprint import naming_checkpoints
from tests.support.rig.released import DEPLOYMENTS, PROMPT_TOKENS, records

pytestmark = pytest.mark.rig


@pytest.mark.usefixtures("cuda")
def test_the_same_deployment_finds_and_reads_each_record(tmp_path):
    from tests.support.rig.engine import Engine  # isort: skip  # Chooses vLLM's platform.
    from vllm import __version_tuple__ as version

    file = Path(__file__).with_name(f"released_blocks_{version[0]}.{version[1]}.json")
    golden, text = json.loads(file.read_text()), prompt(PROMPT_TOKENS)
    released = {name: each for case in golden.values() for name, each in case["records"].items()}
    with DiskPool(tmp_path, size="256MiB") as pool:
        # Rebuild the release's tier: the same names and bytes, and no other record.
        for name, case in golden.items():
            with Engine(DEPLOYMENTS[name], pool) as engine:
                engine.run(text, sampling=naming_checkpoints([case["reused"]]))
        wait_until(lambda: drained(pool.stats()))
        pool.kill()
        for name in records(tmp_path).keys() - released.keys():
            next(tmp_path.glob(f"kvplug/*@{name}*")).unlink()
        assert records(tmp_path).items() <= released.items()
        pool.start()

        for name, case in golden.items():
            with Engine(DEPLOYMENTS[name], pool) as engine:
                assert engine.run(text, max_tokens=2).reused == case["reused"] > 0, name
