"""One SGLang deployment reads what another of other sizes stored. The rig checks every byte."""

from array import array
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalInputs
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.sampling.sampling_params import SamplingParams

from tests.sglang.in_process.test_new_weights import flush, reattach, update_without_a_flush
from tests.sglang.in_process.test_ranks import on_ranks
from tests.support.pools import PoolProcess
from tests.support.sglang_models import eagle3_flags
from tests.support.sglang_rig import Rank, write_checkpoint
from tests.support.vllm_server import tokens
from vllm_kvplug.engines.sglang import tiles
from vllm_kvplug.models.deployed import Deployed, Engine
from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.models.sharing import sharing
from vllm_kvplug.prefix.page_keys import PageHashes
from vllm_kvplug.prefix.siblings import read_advert
from vllm_kvplug.projection.tiles import TpRank

pytestmark = pytest.mark.sglang

PROMPT = tokens(1000, seed=1)
LONGER = [*PROMPT, *tokens(400, seed=2)]
OTHER_PAGES = "--page-size", 32
# No two parts of this state have one size, and its matrices are square.
CONFIGS = {"small-gdn": {"linear_num_value_heads": 4}}


class Sizes(NamedTuple):
    tp: int = 1
    dcp: int = 1
    page: int = 16


def start(pool, family, its):
    flags = "--tp-size", its.tp, "--dcp-size", its.dcp, "--page-size", its.page
    return Rank(pool, family, *flags, checkpoint=CONFIGS.get(family))


def serve_on_a_rank(pool, family, its, prompts):
    with start(pool, family, its) as rank:
        return [rank.evict_everything() or rank.serve(prompt) for prompt in prompts]


def serve(pools, family, its, *prompts):
    """What each prompt reuses from the pool on a fresh server, the same on all of its ranks."""
    if its.tp == 1:
        return serve_on_a_rank(pools, family, its, prompts)
    pools = pools if isinstance(pools, list) else [pools] * its.tp
    first, *others = on_ranks(pools, serve_on_a_rank, family, its, prompts)
    assert all(other == first for other in others)
    return first


def planned(pool, family, reader, writer):
    folder = str(write_checkpoint(pool.folder, family, **CONFIGS.get(family, {})))
    engine = Engine.parse("sglang")
    return sharing(
        *(Deployed.of(folder, engine, EngineFlags(s.tp, s.dcp), s.page) for s in (reader, writer))
    )


@pytest.mark.parametrize(
    ("family", "first", "second", "there", "back"),
    [
        ("dense", Sizes(2), Sizes(), 992, 1392),
        ("dense", Sizes(4), Sizes(2, page=64), 960, 1344),
        ("dense", Sizes(page=1), Sizes(page=64), 960, 1344),
        ("dense", Sizes(page=16), Sizes(page=1), 992, 1392),
        ("mla", Sizes(2, page=1), Sizes(), 992, 1392),
        ("mla", Sizes(2, dcp=2), Sizes(), 992, 1376),
        ("window", Sizes(2), Sizes(), 992, 1392),
        ("small-gdn", Sizes(2), Sizes(page=64), 960, 1344),
        ("small-gdn", Sizes(page=16), Sizes(page=1), 960, 1344),
    ],
    ids=str,
)
def test_a_conversation_moves_there_and_back(pool, family, first, second, there, back):
    assert serve(pool, family, first, PROMPT) == [0]
    assert serve(pool, family, second, LONGER) == [there]
    assert serve(pool, family, first, [*LONGER, 7]) == [back]
    plan = planned(pool, family, second, first)
    assert plan.shares
    assert there % plan.step_tokens == 0


@pytest.mark.parametrize("pages", [(16, 64), (64, 16), (1, 64)], ids=str)
def test_a_writer_leaves_its_windows_where_a_known_reader_can_use_them(pool, pages):
    writer, reader = (Sizes(page=page) for page in pages)
    serve(pool, "window", reader, tokens(100, seed=3))
    serve(pool, "window", writer, PROMPT)
    assert serve(pool, "window", reader, LONGER) == [960]


def test_a_window_that_starts_inside_the_readers_page_misses(pool, monkeypatch):
    monkeypatch.setitem(CONFIGS, "window", {"sliding_window": 130})
    writer, reader = Sizes(), Sizes(page=64)
    serve(pool, "window", reader, tokens(100, seed=3))
    serve(pool, "window", writer, PROMPT)
    assert serve(pool, "window", reader, LONGER) == [0]
    assert not planned(pool, "window", reader, writer).shares


@pytest.mark.parametrize("family", ["dense", "window", "small-gdn"])
def test_a_siblings_entries_continue_the_trees_prefix_and_our_own_chunks(pool, family):
    serve(pool, family, Sizes(page=32), PROMPT[:780])
    serve(pool, family, Sizes(page=64), PROMPT)
    with start(pool, family, Sizes(page=32)) as rank:
        rank.serve(PROMPT[:300])
        assert rank.cache.evictable_size() >= 256
        assert rank.serve(LONGER) == 960


def test_heads_under_dcp_stay_apart(pool):
    writer, reader = Sizes(4, dcp=2), Sizes()
    serve(pool, "dense", writer, PROMPT)
    assert serve(pool, "dense", reader, PROMPT) == [0]
    assert not planned(pool, "dense", reader, writer).shares


def swapped_heads(rank, size):
    return TpRank(size - 1 - rank, size)


def parts_in_another_order(state, *arguments, conv_tiles=tiles.conv_tiles):
    parts = SimpleNamespace(conv_parts=state.conv_parts[::-1], conv_kernel=state.conv_kernel)
    return conv_tiles(parts, *arguments)


@pytest.mark.parametrize(
    ("family", "writer", "name", "mistake", "noticed"),
    [
        ("dense", Sizes(2), "TpRank", swapped_heads, "wrong KV"),
        ("small-gdn", Sizes(2), "conv_tiles", parts_in_another_order, "wrong state"),
        (
            "small-gdn",
            Sizes(page=64),
            "temporal_tile",
            partial(tiles.temporal_tile, is_transposed=True),
            "wrong state",
        ),
    ],
    ids=["swapped heads", "conv parts", "transposed state"],
)
def test_the_rig_notices_a_wrong_tiling(pool, family, writer, name, mistake, noticed):
    with patch.object(tiles, name, mistake):
        serve(pool, family, writer, PROMPT)
    with pytest.raises(AssertionError, match=noticed):
        serve(pool, family, Sizes(), PROMPT)


@pytest.mark.parametrize(("family", "hit"), [("dense", 992), ("small-gdn", 960)])
def test_ranks_on_two_hosts_read_only_what_both_pools_have(pool, family, hit):
    only_here, only_there, shorter_there = (tokens(1000, seed) for seed in (3, 4, 5))
    with PoolProcess() as other:
        serve(pool, family, Sizes(), PROMPT, only_here, shorter_there)
        serve(other, family, Sizes(), PROMPT, only_there, shorter_there[:600])
        prompts = PROMPT, only_here, only_there, shorter_there
        assert serve([pool, other], family, Sizes(2), *prompts) == [hit, 0, 0, 0]


def steps_after_a_failed_lookup(pool):
    """The second rank gets no result for the lookup at which the first learns of a sibling."""
    with start(pool, "window", Sizes(2)) as rank:
        linker = rank.cache.linker.cache_linker
        select = linker.select_prefetch_path
        if dist.get_rank():
            linker.select_prefetch_path = lambda _, *arguments: select([], *arguments)
        request = rank.enqueue(PROMPT)
        rank.settle()
        request.init_next_round_input(rank.cache)
        return linker.kvplug_cut(request, range(len(PROMPT)))


def test_ranks_cut_the_same_step_though_one_has_lost_its_lookup(pool):
    serve(pool, "window", Sizes(page=64), tokens(100, seed=3))
    assert on_ranks([pool] * 2, steps_after_a_failed_lookup) == [960, 960]


def sglang_hashes(prompt, page_tokens, salt):
    request = Req("id", "", array("q", prompt), SamplingParams(), cache_salt=salt)
    key = RadixKey.from_req(request, request.origin_input_ids).page_aligned(page_tokens)
    return get_storage_hash_str(key, None, page_size=page_tokens)


@pytest.mark.parametrize("page_tokens", [1, 16, 64])
@pytest.mark.parametrize("salt", [None, "", "tenant", "ténant ☃"])
def test_page_hashes_are_sglangs(page_tokens, salt):
    prompt = [0, 262_143, *PROMPT[:200]]
    ours, theirs = PageHashes(prompt, page_tokens, salt), sglang_hashes(prompt, page_tokens, salt)
    assert ours[len(theirs) - 1] == theirs[-1]
    assert list(ours) == theirs


@pytest.mark.parametrize("salt", ["sglang-mm-v1:00", "sglang-mm-page-v1:pages:"])
def test_a_salt_that_sglang_escapes_has_no_page_hashes(salt):
    assert not PageHashes(PROMPT, 16, salt)


def reused(pool, *flags, family="dense", request=None, **options):
    with Rank(pool, family, *flags, **options) as rank:
        return rank.serve(PROMPT, **(request or {}))


def test_a_salt_keeps_tenants_apart_between_siblings(pool):
    reused(pool, request={"cache_salt": "tenant"})
    with Rank(pool, "dense", *OTHER_PAGES) as rank:
        hits = [rank.serve(PROMPT, cache_salt=salt) for salt in (None, "another", "tenant")]
    assert hits == [0, 0, 992]


def test_a_request_with_more_than_tokens_takes_nothing_from_a_sibling(pool):
    reused(pool)
    image = MultimodalDataItem(
        modality=Modality.IMAGE, feature=torch.ones(3, 8, 8), offsets=[(900, 939)]
    )
    image.set_pad_value()
    with Rank(pool, "dense", *OTHER_PAGES) as rank:
        with_image = rank.request(PROMPT)
        with_image.multimodal_inputs = MultimodalInputs([image])
        with_image.bind_multimodal_cache_namespace(cache_page_size=32)
        requests = {
            "media": with_image,
            "adapter": rank.request(PROMPT, lora_id="adapter"),
            "extra_key": rank.request(PROMPT, extra_key="key"),
            "input_embeds": rank.request(PROMPT, input_embeds=[[0.0]] * len(PROMPT)),
            "tokens alone": rank.request(PROMPT),
        }
        hits = {}
        for name, request in requests.items():  # None is computed, so none finds another's.
            rank.cache.linker.prefetch(request)
            rank.settle()
            hits[name] = rank.cache.evictable_size()
    assert hits == dict.fromkeys(requests, 0) | {"tokens alone": 992}


@pytest.mark.parametrize("event", [flush, update_without_a_flush, reattach])
def test_nothing_comes_from_a_sibling_once_the_weights_may_have_changed(pool, event):
    other = tokens(1000, seed=3)
    serve(pool, "dense", Sizes(), PROMPT, other)
    with Rank(pool, "dense", *OTHER_PAGES) as rank:
        assert rank.serve(other) == 992
        event(rank)
        assert rank.serve(PROMPT) == 0


def apart(pool, name):
    """The flags and options of a deployment that shares only with identical ones."""
    if name == "deterministic":
        return ["--attention-backend", "triton", "--enable-deterministic-inference"], {}
    if name == "drafts":
        return eagle3_flags(write_checkpoint(pool.folder, "dense", weights=b"draft")), {}
    return [], {"settings": {"portable": False}}


@pytest.mark.parametrize("name", ["deterministic", "drafts", "portable=false"])
def test_a_deployment_that_stays_apart_neither_reads_nor_is_read(pool, name):
    (flags, options), other = apart(pool, name), tokens(1000, seed=3)
    reused(pool)
    with Rank(pool, "dense", *OTHER_PAGES, *flags, **options) as rank:
        assert [rank.serve(PROMPT), rank.serve(other)] == [0, 0]
    with Rank(pool, "dense", "--page-size", 64) as rank:
        assert [rank.serve(PROMPT), rank.serve(other)] == [960, 0]


@pytest.mark.parametrize(
    ("flags", "dtype", "across_backends"),
    [
        ([], torch.bfloat16, 992),
        (["--kv-cache-dtype", "fp8_e4m3"], torch.float8_e4m3fn, 0),
        ([], torch.float8_e4m3fn, 0),
    ],
    ids=["bfloat16", "fp8 by flag", "fp8 by checkpoint"],
)
def test_an_fp8_cache_does_not_cross_attention_backends(pool, flags, dtype, across_backends):
    hit = partial(reused, pool, *flags, pools={"dtype": dtype})
    hit()
    assert hit("--attention-backend", "triton") == across_backends
    assert hit(*OTHER_PAGES) == 992


@pytest.mark.parametrize(
    ("model_default", "hits"), [("bfloat16", [960, 960]), ("float32", [960, 0])]
)
def test_a_state_is_never_coarser_than_the_models_default(pool, model_default, hits):
    """Down from float32, and then up from bfloat16."""
    prompts, found = (PROMPT, tokens(1000, seed=3)), []
    for dtype, served in (
        ("float32", prompts[:1]),
        ("bfloat16", prompts),
        ("float32", prompts[1:]),
    ):
        checkpoint = {"mamba_ssm_dtype": model_default}
        with Rank(pool, "small-gdn", "--mamba-ssm-dtype", dtype, checkpoint=checkpoint) as rank:
            if found:
                rank.state_precision = torch.bfloat16
            found += [rank.serve(prompt) for prompt in served]
    assert found == [0, hits[0], 0, hits[1]]


@pytest.mark.parametrize("flag", [None, "--decrypted-config-file", "--json-model-override-args"])
def test_a_config_from_elsewhere_stays_on_sglang(pool, flag):
    config = write_checkpoint(pool.folder, "dense") / "config.json"
    value = config if flag == "--decrypted-config-file" else '{"rms_norm_eps": 0.1}'
    with Rank(pool, "dense", *([flag, value] if flag else [])) as rank:
        advert = rank.cache.linker.cache_linker._context.siblings.announcement.advert
    assert bool(read_advert(advert)[0].provenance.stays_in_engine) == bool(flag)
