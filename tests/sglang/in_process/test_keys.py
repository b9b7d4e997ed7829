"""Whatever changes the bytes changes the keys."""

import json

import pytest
import torch
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalInputs

from tests.support.sglang_rig import Rank
from tests.support.vllm_server import tokens

pytestmark = pytest.mark.sglang

PROMPT = tokens(300, seed=1)
HIT = 288
OWN_KEYS_ONLY = {"portable": False}


def reused(pool, *flags, request=None, **options):
    with Rank(pool, "dense", *flags, **options) as rank:
        return rank.serve(PROMPT, **(request or {}))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {"checkpoint": {"weights": b"tuned"}}),
        ([], {"checkpoint": {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}}),
        (["--json-model-override-args", '{"rms_norm_eps":0.1}'], {}),
        (["--dtype", "float16"], {}),
        (["--weight-version", "step-2"], {}),
        ([], {"pools": {"dtype": torch.float16}}),
        ([], {"pools": {"kv_cache_layout": "hnd"}}),
        ([], {"request": {"cache_salt": "tenant"}}),
        ([], {"request": {"lora_id": "adapter"}}),
    ],
    ids=str,
)
def test_a_difference_misses_and_then_hits_its_own(pool, flags, options):
    reused(pool)
    assert reused(pool, *flags, **options) == 0
    assert reused(pool, *flags, **options) >= HIT


def test_another_page_size_has_keys_of_its_own(pool):
    reused(pool, settings=OWN_KEYS_ONLY)
    assert [reused(pool, "--page-size", 32, settings=OWN_KEYS_ONLY) for _ in range(2)] == [0, HIT]


def test_another_state_dtype_has_keys_of_its_own(pool):
    hits = []
    for dtype in ("float32", "bfloat16", "bfloat16"):
        with Rank(pool, "small-gdn", "--mamba-ssm-dtype", dtype, settings=OWN_KEYS_ONLY) as rank:
            hits.append(rank.serve(PROMPT))
    assert hits == [0, 0, 256]


def test_the_same_checkpoint_hits_from_another_folder_under_another_name(pool):
    reused(pool)
    moved = {"_name_or_path": "elsewhere"}
    assert reused(pool, "--served-model-name", "other", checkpoint=moved) == HIT


def test_an_adapter_replaced_at_the_same_path_misses(pool):
    folder = pool.folder / "snapshots" / ("a" * 40)
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8}))
    hits = []
    for weights in (b"first", b"first", b"second"):
        (folder / "adapter_model.bin").write_bytes(weights)
        hits.append(reused(pool, "--lora-paths", f"tuned={folder}", request={"lora_id": "id"}))
    assert hits == [0, HIT, 0]


def reused_with_adapters(pool, **weights):
    """By a request for the adapter `stable`, on a server that starts with all of these."""
    paths = {}
    for name, its in weights.items():
        folder = paths[name] = pool.folder / "snapshots" / name.encode().hex().ljust(40, "0")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps({"r": 8}))
        (folder / "adapter_model.bin").write_bytes(its)
    request = {"lora_id": LoRARef.deterministic_id("stable", str(paths["stable"]))}
    return reused(pool, "--lora-paths", *(f"{n}={p}" for n, p in paths.items()), request=request)


def test_an_adapter_that_takes_over_the_name_of_another_misses(pool):
    assert reused_with_adapters(pool, stable=b"first", canary=b"second") == 0
    assert reused_with_adapters(pool, stable=b"first", canary=b"second") == HIT
    assert reused_with_adapters(pool, previous=b"first", stable=b"second") == 0


def test_an_adapter_loaded_at_run_time_shares_nothing_with_an_earlier_load(pool):
    loads = [LoRARef(lora_name="tuned", lora_path="/adapters/tuned") for _ in range(2)]
    assert [reused(pool, request={"lora_id": load.lora_id}) for load in loads] == [0, 0]


def test_a_deterministic_server_reads_only_what_another_computed(pool):
    flags = "--attention-backend", "triton"
    reused(pool, *flags)
    assert [reused(pool, *flags, "--enable-deterministic-inference") for _ in range(2)] == [0, HIT]


def reused_with_image(pool, pixels, **fields):
    image = MultimodalDataItem(
        modality=Modality.IMAGE, feature=pixels, offsets=[(20, 59)], **fields
    )
    image.set_pad_value()
    with Rank(pool, "dense") as rank:
        request = rank.request([*PROMPT[:20], *[image.pad_value] * 40, *PROMPT[60:]])
        request.multimodal_inputs = MultimodalInputs([image])
        request.bind_multimodal_cache_namespace(cache_page_size=16)
        rank.cache.linker.prefetch(request)
        return rank.finish(request)


@pytest.mark.parametrize("named", [{}, {"hash": 7}], ids=str)
def test_another_image_misses_even_under_the_same_hash(pool, named):
    images = [torch.full((3, 8, 8), shade) for shade in (0.0, 0.5, 0.0)]
    assert [reused_with_image(pool, image, **named) for image in images] == [0, 0, HIT]


def test_dummy_weights_share_nothing(pool):
    assert [reused(pool, "--load-format", "dummy") for _ in range(2)] == [0, 0]
    assert reused(pool) == 0
