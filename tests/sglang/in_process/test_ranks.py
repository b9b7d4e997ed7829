"""Several ranks, each a process, with real collectives."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from sglang.srt.layers.dcp.layout import localize_dcp_indices
from sglang.srt.runtime_context import get_parallel

from tests.support.chat_models import DROPS_REASONING
from tests.support.pools import PoolProcess
from tests.support.sglang_chat import rendered, scripted_chat
from tests.support.sglang_rig import Rank
from tests.support.vllm_server import tokens
from vllm_kvplug import ConfigError

pytestmark = pytest.mark.sglang

PROMPT = tokens(1000, seed=1)
MLA_TOKEN_BYTES = 4 * (64 + 32) * 2
HEAD_TOKEN_BYTES = 4 * 2 * 64 * 2


def on_ranks(pools, job, *arguments):
    """What `job` returns on one rank for each of `pools`."""
    import_module("vllm_kvplug.transfer.move_kernel")  # Or each fork would compile it.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(len(pools), get_context("fork")) as processes,
    ):
        places = [SimpleNamespace(socket=pool.socket, folder=pool.folder) for pool in pools]
        jobs = [
            processes.submit(join, folder, rank, len(pools), job, place, *arguments)
            for rank, place in enumerate(places)
        ]
        return [each.result() for each in jobs]


def join(folder, rank, ranks, job, pool, *arguments):
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=ranks)
    pool.folder = pool.folder / f"rank {rank}"
    return job(pool, *arguments)


def serve(pool, family, *flags, prompt=PROMPT):
    with Rank(pool, family, "--tp-size", dist.get_world_size(), *flags) as rank:
        return rank.serve(prompt)


@pytest.mark.parametrize(
    ("family", "ranks", "flags", "token_bytes"),
    [
        ("dense", 2, [], 2 * HEAD_TOKEN_BYTES),
        ("dense", 4, [], 2 * HEAD_TOKEN_BYTES),
        ("mla", 2, [], MLA_TOKEN_BYTES),
        ("mla", 4, ["--dcp-size", 2], MLA_TOKEN_BYTES),
        ("dense", 4, ["--dcp-size", 2], 2 * HEAD_TOKEN_BYTES),
    ],
    ids=["split heads", "repeated heads", "MLA", "MLA with DCP", "heads with DCP"],
)
def test_each_rank_gets_its_share_and_each_byte_is_stored_once(
    pool, family, ranks, flags, token_bytes
):
    for reused in (0, 992):
        assert on_ranks([pool] * ranks, serve, family, *flags) == [reused] * ranks
    counters = pool.stats().counters
    assert counters.stored_bytes == 992 * token_bytes
    assert (counters.lookups, counters.hit_tokens) == (2, 992)


@pytest.mark.parametrize("flags", [[], ["--dcp-size", 2]], ids=str)
def test_each_rank_gets_its_own_state_back(pool, flags):
    for reused in (0, 960):
        assert on_ranks([pool] * 2, serve, "small-gdn", *flags) == [reused] * 2


def chat(pool, family):
    """What each request of a chat reuses from the pool, and the prefill steps of all."""
    flags = "--tp-size", 2, "--page-size", 64
    with Rank(pool, family, *flags, checkpoint={"template": DROPS_REASONING}) as rank:
        prompts = map(rendered, scripted_chat().values())
        return [rank.evict_everything() or rank.serve(p) for p in prompts], rank.prefill_steps


@pytest.mark.parametrize("family", ["window", "small-gdn"])
def test_ranks_cut_the_same_steps_though_only_one_asks_the_pool(pool, family):
    reused = [0, 640, 832, 1088, 1280, 1088, 0, 1280, 1280]
    assert on_ranks([pool] * 2, chat, family) == [(reused, len(reused) + 2)] * 2


def test_windows_under_dcp_are_refused(pool):
    with pytest.raises(ConfigError, match="DCP 2"):
        on_ranks([pool] * 2, serve, "window", "--dcp-size", 2)


def serve_own(pool):
    flags = "--tp-size", dist.get_world_size()
    with Rank(pool, "dense", *flags, settings={"portable": False}) as rank:
        return rank.serve(PROMPT)


def test_another_tp_size_has_keys_of_its_own(pool):
    on_ranks([pool] * 2, serve_own)
    assert [on_ranks([pool], serve_own) for _ in range(2)] == [[0], [992]]


def serve_less(pool, family):
    return serve(pool, family, prompt=PROMPT[:600])


@pytest.mark.parametrize(("family", "common"), [("dense", 512), ("window", 0)])
def test_hosts_reuse_only_what_all_their_pools_have(pool, family, common):
    with PoolProcess() as other, PoolProcess() as third:
        on_ranks([pool, other], serve, family)
        assert on_ranks([pool, other], serve, family) == [992] * 2
        on_ranks([pool, third], serve_less, family)
        assert on_ranks([pool, third], serve, family) == [common] * 2


def rows_written_by_sglang(pool):
    """Which of the slots of two pages each row holds, by SGLang's kernel and by the rig's rule."""
    with Rank(pool, "mla", "--tp-size", 2, "--dcp-size", 2) as rank:
        kv, slots = rank.allocator.get_kvcache(), rank.allocator.alloc(64)
        marks = torch.arange(1, 65, dtype=torch.bfloat16).view(64, 1, 1)
        latent, rope = marks.repeat(1, 1, 64), marks.repeat(1, 1, 32)
        kv.set_mla_kv_buffer(SimpleNamespace(layer_id=0), slots, latent, rope)
        rows = localize_dcp_indices(slots, 2, get_parallel().attn_dcp_rank)
        rank.allocator.free(slots)
        written = kv.kv_buffer[0][:, 0, 0]
        return written[rows[rows >= 0]].tolist(), int(written.count_nonzero())


def test_the_rig_places_dcp_rows_where_sglangs_kernel_does(pool):
    first, second = on_ranks([pool] * 2, rows_written_by_sglang)
    assert (first, second) == ((list(range(1, 65, 2)), 32), (list(range(2, 65, 2)), 32))
