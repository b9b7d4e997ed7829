"""Real vLLM servers store a prompt under the keys and labels that the first release used."""

from pathlib import Path

import pytest

from tests.support.fixed_models import build_fixed_model
from tests.support.golden_keys import DiskPool, prompt
from tests.support.processors import VllmOnAvx2
from tests.support.vllm_server import connector_flags

pytestmark = pytest.mark.engine

GOLDEN = Path(__file__).with_name("golden_keys.json")
DEPLOYMENTS = {
    "dense": ("dense", 1),
    "window": ("window", 1),
    "hybrid": ("qwen3-next", 1),
    "hybrid-tp2": ("qwen3-next", 2),
}


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_keys_and_labels_are_the_releases(name, tmp_path):
    family, tp = DEPLOYMENTS[name]
    model = build_fixed_model(family, tmp_path)
    with DiskPool(tmp_path) as pool:
        flags = ["--tensor-parallel-size", tp, *connector_flags(pool)]
        with VllmOnAvx2(model, *flags, cache_bytes=16 << 20, max_tokens=1024) as server:
            server.complete(prompt(600), max_tokens=2)
            server.forget()
        pool.assert_stored_as_released(GOLDEN, name)
