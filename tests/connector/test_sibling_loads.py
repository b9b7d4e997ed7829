"""Loads that convert another deployment's records, checked value by value through a real pool."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec import structs

from tests.support.host_driver import HostDriver, emulated_copier
from tests.support.tiled import ORDERS, Spec, TiledDeployment
from vllm_kvplug.prefix.siblings import read_advert
from vllm_kvplug.projection.tiles import StateShape
from vllm_kvplug.shm.memory import create_memory
from vllm_kvplug.shm.slots import Extent
from vllm_kvplug.transfer import converter
from vllm_kvplug.transfer.converter import Converter, SourceRecord, Staging
from vllm_kvplug.transfer.cpu import CpuCopier
from vllm_kvplug.transfer.plain import PlainCopier

pytestmark = pytest.mark.slow

TOKENS = range(200)
GDN = Spec(state=StateShape("gdn", 8, 6, 4, 4, 4))
MODELS = {
    "dense": Spec(),
    "repeated heads": Spec(heads=1),
    "window": Spec(window=23),
    "gdn": GDN,
    "mamba2 with one group": Spec(state=StateShape("mamba2", 4, 6, 10, 1, 4)),
    "kda": Spec(heads=1, is_latent=True, state=StateShape("kda", 4, 4, 4, 4, 3)),
}


def random_topology(model, rng, block=None):
    tp = rng.choice([1, 2, 4])
    dcp = rng.choice([n for n in (1, 2, 4) if n <= max(tp // model.heads, 1)])
    interleave = rng.choice([1, 2, 8]) if dcp > 1 else 1
    return model.but(
        tp=tp,
        dcp=dcp,
        interleave=interleave,
        block=block or rng.choice([8, 16, 24]),
        chunk=math.lcm(rng.choice([8, 20, 48]), dcp * interleave),
        order=rng.choice(ORDERS[:3] if model.is_latent else ORDERS),
        state_dtype=rng.choice(["float32", "bfloat16"]),
        draft_columns=rng.choice([0, 3]),
        channels_first=rng.random() < 0.5,
        state_is_transposed=rng.random() < 0.5,
    )


def stage(deployment, copier):
    """As for pages on a GPU."""
    for mover, rank in zip(deployment.movers, deployment.ranks, strict=True):
        mover.sibling_loader.staging = Staging(copier, rank.tiled)


@pytest.mark.parametrize("name", MODELS)
def test_any_topology_reads_any_other(pool, name, monkeypatch):
    monkeypatch.setattr(converter, "STAGING_BYTES", 3000)  # So that a load has several slices.
    rng = random.Random(name)
    for turn in range(8):
        specs = [random_topology(MODELS[name], rng, 8 * (name == "window")) for _ in range(2)]
        with TiledDeployment(specs[0], pool) as writer, TiledDeployment(specs[1], pool) as reader:
            if turn % 2:
                stage(reader, PlainCopier(torch.device("cpu")))
            stop = rng.randrange(2, len(TOKENS))
            wanted = range(rng.choice([0, rng.randrange(stop)]), stop)
            writer.compute(range(stop))
            writer.store(TOKENS, stop)
            assert not reader.holds(wanted)
            assert reader.load(reader.job_from(writer, TOKENS, wanted)), (specs, wanted)
            assert reader.holds(wanted), (specs, wanted)


def test_the_gpus_copier_loads_what_was_staged(pool):
    copier = emulated_copier(HostDriver(), "dma")
    with TiledDeployment(GDN.but(tp=2), pool) as writer, TiledDeployment(GDN, pool) as reader:
        stage(reader, copier)
        writer.compute(range(150))
        writer.store(TOKENS, 150)
        assert reader.load(reader.job_from(writer, TOKENS, range(20, 150)))
        assert reader.holds(range(20, 150))
        assert copier.pinned(reader.movers[0].sibling_loader.staging.memory).pinned_bytes


def test_a_staged_state_gets_no_bytes_of_an_earlier_load_in_its_draft_columns(pool):
    wide = GDN.but(draft_columns=3)
    with TiledDeployment(GDN, pool) as writer, TiledDeployment(wide, pool) as reader:
        stage(reader, CpuCopier())
        writer.compute(range(150))
        writer.store(TOKENS, 150)
        assert reader.load(reader.job_from(writer, TOKENS, range(150)))
        column_bytes = 2 * (4 * 4 + 4 * 4 + 8 * 6)
        for layer in reader.ranks[0].held[1][1].buffers:
            conv = layer.view(2, -1)[1, : 6 * column_bytes].view(6, -1)
            assert conv.any(1).tolist() == [True] * 3 + [False] * 3


@pytest.fixture
def pair(pool):
    with TiledDeployment(GDN.but(tp=2), pool) as writer, TiledDeployment(GDN, pool) as reader:
        writer.compute(range(150))
        writer.store(TOKENS, 150)
        yield writer, reader


def test_it_writes_no_earlier_token_and_zeroes_the_rest_of_the_block(pair):
    writer, reader = pair
    assert reader.load(reader.job_from(writer, TOKENS, range(48, 150)))
    keys, _ = reader.ranks[0].views[0]["0.0"]["key"]
    by_token = keys[reader.tables[0]].flatten(0, 1)
    assert (by_token[:48] == -1).all()
    assert (by_token[150:160] == 0).all()
    assert (by_token[160:] == -1).all()


@pytest.mark.parametrize("were_evicted", [False, True])
def test_our_own_chunks_are_copied_and_only_the_rest_is_converted(pool, pair, were_evicted):
    writer, reader = pair
    if not were_evicted:
        reader.store(TOKENS, 64)  # Its pages hold no computed value, which marks these chunks.
    assert reader.load(reader.job_from(writer, TOKENS, range(150), own_chunks=2))
    assert reader.holds(range(64, 150))
    assert reader.holds(range(150)) == were_evicted
    stats = pool.stats()
    assert (stats.pinned_slots, sum(stats.counters.hits.values())) == (0, 1)


def test_a_state_is_never_loaded_for_another_position(pool, pair):
    writer, reader = pair
    job = reader.job_from(writer, TOKENS, range(150))
    assert not reader.load(replace(job, tokens=range(149)))
    assert not reader.load(replace(job, sibling=replace(job.sibling, point=None)))
    assert pool.stats().pinned_slots == 0


def test_a_window_that_starts_too_late_fails_the_load(pool):
    spec = MODELS["window"]
    with TiledDeployment(spec.but(block=8), pool) as writer, TiledDeployment(spec, pool) as reader:
        writer.store(TOKENS, 100)
        assert not reader.load(reader.job_from(writer, TOKENS, range(100)))


def test_entries_that_are_gone_fail_the_load(pair):
    writer, reader = pair
    assert not reader.load(reader.job_from(writer, range(1, 201), range(150)))


def test_a_tiling_that_promises_more_than_its_records_hold_reads_nothing(pair):
    writer, reader = pair
    whole = TiledDeployment(GDN.but(order="head-major")).advert
    job = reader.job_from(writer, TOKENS, range(150))
    lying = structs.replace(whole, namespace=writer.advert.namespace)
    assert not reader.load(replace(job, sibling=replace(job.sibling, advert=lying)))
    assert all((view == -1).all() for view, _ in reader.ranks[0].views[0]["0.0"].values())


def test_a_state_is_narrowed_as_torch_rounds_it(pool):
    narrow = GDN.but(state_dtype="bfloat16")
    with TiledDeployment(GDN, pool) as writer, TiledDeployment(narrow, pool) as reader:
        wide, ours = (each.ranks[0].views[1]["1.0"]["temporal"][0][1] for each in (writer, reader))
        wide.normal_(generator=torch.Generator().manual_seed(0))
        ties = [1 + 2**-8, 1 + 3 * 2**-8]
        wide.view(-1)[:5] = torch.tensor([*ties, math.inf, -3.4e38, math.nan])
        wide.view(-1).view(torch.int32)[5] = 0x7FFFFFFF
        writer.store(TOKENS, 10)
        assert reader.load(reader.job_from(writer, TOKENS, range(10)))
        torch.testing.assert_close(ours, wide.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_a_record_in_several_extents_is_converted():
    writer, reader = TiledDeployment(Spec(order="head-major")), TiledDeployment(Spec(tp=2))
    writer.compute(range(16))
    pages = writer.ranks[0].held[0][1]
    block = [buffer.view(pages.layout.pages, -1)[writer.tables[0][0]] for buffer in pages.buffers]
    record, memory = torch.cat(block).numpy(), create_memory(1 << 16)
    extents = Extent(8192, 1001), Extent(0, len(record) - 1001)
    pool = np.frombuffer(memory.view, np.uint8)
    pool[8192:][:1001], pool[: len(record) - 1001] = record[:1001], record[1001:]
    for rank in reader.ranks:
        staging = Staging(CpuCopier(), rank.tiled) if rank.rank else None
        converting = Converter(rank.tiled[0], read_advert(writer.advert)[0], staging)
        records = {0: [SourceRecord(range(16), extents)]}
        list(converting.load(memory, records, reader.tables[0], range(16), None))
    assert reader.holds(range(16))
