"""Whatever changes the bytes changes the keys."""

import json

import pytest
import torch
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalInputs
from sglang.srt.runtime_context import get_context

from tests.support.sglang_rig import Rank
from tests.support.vllm_server import tokens

pytestmark = pytest.mark.sglang

PROMPT = tokens(300, seed=1)
HIT = 288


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
        (["--page-size", 32], {}),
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


def test_another_state_dtype_misses(pool):
    hits = []
    for dtype in ("float32", "bfloat16", "bfloat16"):
        with Rank(pool, "small-gdn", "--mamba-ssm-dtype", dtype) as rank:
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


def reused_with_image(pool, pixels):
    image = MultimodalDataItem(modality=Modality.IMAGE, feature=pixels, offsets=[(20, 59)])
    image.set_pad_value()
    with Rank(pool, "dense") as rank:
        request = rank.request([*PROMPT[:20], *[image.pad_value] * 40, *PROMPT[60:]])
        request.multimodal_inputs = MultimodalInputs([image])
        request.bind_multimodal_cache_namespace(cache_page_size=16)
        rank.cache.linker.prefetch(request)
        return rank.finish(request)


def test_another_image_misses(pool):
    images = [torch.full((3, 8, 8), shade) for shade in (0.0, 0.5, 0.0)]
    assert [reused_with_image(pool, image) for image in images] == [0, 0, HIT]


def test_dummy_weights_share_nothing(pool):
    assert [reused(pool, "--load-format", "dummy") for _ in range(2)] == [0, 0]
    assert reused(pool) == 0


def flush(rank):
    rank.cache.reset()
    rank.allocator.clear()


def update_without_a_flush(rank):
    get_context().override("scheduler.weight_version", weight_version="step-2")


def reattach(rank):
    rank.cache.linker_attachment.detach()
    rank.cache.linker_attachment.attach()


@pytest.mark.parametrize("event", [flush, update_without_a_flush, reattach])
def test_once_weights_may_have_changed_nothing_is_shared_either_way(pool, event):
    later = tokens(300, seed=2)
    reused(pool)
    with Rank(pool, "dense") as rank:
        event(rank)
        assert rank.serve(PROMPT) == 0
        rank.serve(later)
        rank.evict_everything()
        assert rank.serve(later) == HIT
    with Rank(pool, "dense") as rank:
        assert [rank.serve(later), rank.serve(PROMPT)] == [0, HIT]
