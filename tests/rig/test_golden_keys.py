"""Deployments that need a GPU keep the first release's keys and labels, on each vLLM."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.golden_keys import DiskPool, prompt
from tests.support.processors import processor
from tests.support.rig.blueprint import (
    ATTENTION,
    DENSE,
    HYBRID,
    KIMI_K3,
    MLA,
    MLA_HYBRID,
    OPAQUE,
    STATE,
    WINDOWED,
)

pytestmark = pytest.mark.rig

BACKENDS = ("FlashAttentionBackend", "FlashInferBackend", "TritonAttentionBackend")
MLA_BACKENDS = (
    "CutlassMLABackend",
    "FlashAttnMLABackend",
    "FlashInferMLABackend",
    "FlashMLABackend",
    "KimiK3KvBalancedMLABackend",
    "TokenspeedMLABackend",
    "TritonMLABackend",
)
LONG_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
DEPLOYMENTS = {
    "dense": DENSE,
    "window": WINDOWED,
    "hybrid": HYBRID,
    "hybrid-pp2-tp2": HYBRID.but(layers=(STATE, ATTENTION) * 2, pp=2, tp=2),
    "repeated-heads-tp4": DENSE.but(tp=4),
    "head-major-fp8": DENSE.but(layout="LBHNC", kv_dtype="fp8"),
    "each-backend": DENSE.but(layers=tuple(replace(ATTENTION, backend=b) for b in BACKENDS)),
    "each-mla-backend": DENSE.but(layers=tuple(replace(MLA, backend=b) for b in MLA_BACKENDS)),
    "opaque-backend": DENSE.but(layers=(OPAQUE,), block=32, kernel_block=16),
    "mla-dcp2-of-tp4": MLA_HYBRID.but(tp=4, interleave=8),
    "eagle": DENSE.but(speculation="eagle"),
    "mtp": DENSE.but(speculation="mtp"),
    "multi-mtp": DENSE.but(speculation="multi-mtp"),
    "rope-that-follows-the-length": DENSE.but(hf_overrides={"rope_parameters": LONG_ROPE}),
}
PROCESSORS = {
    "avx512": {},
    "avx512-bf16": {"bf16": True},
    "amx": {"bf16": True, "amx": True},
}


@pytest.fixture
def cuda():
    """What vLLM says of its platform on an NVIDIA GPU."""
    from tests.support.rig.configs import current_platform

    with (
        mock.patch.object(current_platform, "is_cpu", return_value=False),
        mock.patch.object(current_platform, "device_name", "cuda"),
    ):
        yield


@pytest.fixture(scope="module")
def disk_pool(tmp_path_factory):
    with DiskPool(tmp_path_factory.mktemp("tier")) as pool:
        yield pool


@pytest.fixture
def check(disk_pool):
    """`check(name, blueprint)` runs one request. `inputs` gives its others, from the engine."""
    from tests.support.rig.engine import Engine  # isort: skip  # Chooses vLLM's platform.
    from vllm import __version_tuple__ as version

    golden = Path(__file__).with_name(f"golden_keys_{version[0]}.{version[1]}.json")

    def check(name, blueprint, prompt_tokens=70, inputs=lambda engine: {}):
        with Engine(blueprint, disk_pool) as engine:
            engine.run(prompt(prompt_tokens), max_tokens=2, **inputs(engine))
        disk_pool.assert_stored_as_released(golden, name)

    return check


def save_large_weights(path, size_bytes):
    words = np.arange(size_bytes // 4, dtype=np.uint32)
    parts = np.split(words, [len(words) // 3, len(words) // 3 + 100])
    names = ("model.embed_tokens.weight", "model.norm.weight", "lm_head.weight")
    save_file(dict(zip(names, parts, strict=True)), path)


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_a_deployment(cuda, check, name):
    check(name, DEPLOYMENTS[name])


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_processor(check, name):
    with processor("AVX512", **PROCESSORS[name]):
        check(name, DENSE)


def test_kimi_k3_with_the_default_chunk(cuda, check):
    check("kimi-k3", KIMI_K3.but(settings={}), prompt_tokens=3100)


def test_a_salt(cuda, check):
    check("salt", DENSE, inputs=lambda engine: {"cache_salt": "tenant-é"})


def test_an_image(cuda, check):
    check("image", DENSE, inputs=lambda engine: {"images": [(20, 30, "0123456789abcdef" * 4)]})


def test_prompt_embeddings(cuda, check):
    import torch

    embeds = (torch.arange(70 * 4) % 256).view(70, 4).to(torch.bfloat16)
    check("embeddings", DENSE, inputs=lambda engine: {"prompt_embeds": embeds})


def test_an_adapter_too_large_to_be_read_whole(cuda, check):
    def inputs(engine):
        adapter = engine.adapter(weights=1)
        save_large_weights(Path(adapter.lora_path) / "model.safetensors", 24 << 20)
        return {"lora_request": adapter}

    check("lora", DENSE.but(enable_lora=True), inputs=inputs)


def test_weights_too_large_to_be_read_whole(cuda, check):
    from tests.support.rig import configs

    save_snapshot = configs.save_snapshot

    def save_larger_snapshot(*arguments):
        folder = save_snapshot(*arguments)
        save_large_weights(folder / "model-2.safetensors", 192 << 20)
        return folder

    with mock.patch.object(configs, "save_snapshot", save_larger_snapshot):
        check("large-weights", DENSE)
