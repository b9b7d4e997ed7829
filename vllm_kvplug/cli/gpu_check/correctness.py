"""Checks of a copier's bytes and of their order. Each raises `KVPlugError` if it fails."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import torch

from vllm_kvplug.cli.bench.copy_cases import CopyCase, Workload
from vllm_kvplug.cli.gpu_check.machine import Machine
from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.connector.jobs import LoadJob, Snapshot, StoreJob
from vllm_kvplug.connector.mover import Mover
from vllm_kvplug.errors import KVPlugError
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.keys import Chain, derive_key
from vllm_kvplug.prefix.shards import Schema, Shard
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.projection.kinds import FullAttention
from vllm_kvplug.projection.layout import Plane
from vllm_kvplug.shm.memory import backed_memory
from vllm_kvplug.transfer.copier import Copier, Pages
from vllm_kvplug.transfer.plain import PlainCopier

BYTES_PER_CASE = 64 << 20
_SMALL = CopyCase("order", FullAttention(16), 256, 2, (Plane(0, 0, 16 * 512, 512),))


def check_bytes(copier: Copier, case: CopyCase, socket: Path, device: torch.device) -> None:
    """A prompt that ends inside a block goes through the pool: stored by `copier` and loaded by
    plain torch, then the other way round. Both must give what plain torch alone gives."""
    settings = Settings.parse({"socket": socket, "autostart": False, "pool_timeout": 30})
    workload, plain = Workload(case, BYTES_PER_CASE, device), PlainCopier(device)
    with closing(PoolClient(settings, None, map_memory=True)) as client:
        client.connect()
        copier.prepare(client.memory)
        expected = _round_trip(plain, plain, case, workload, settings)
        for storer, loader in ((copier, plain), (plain, copier)):
            loaded = _round_trip(storer, loader, case, workload, settings)
            if not all(map(torch.equal, loaded.buffers, expected.buffers)):
                action = "stored" if storer is copier else "loaded"
                raise KVPlugError(f"wrong bytes were {action} for {case.name}")


def _round_trip(
    storer: Copier, loader: Copier, case: CopyCase, workload: Workload, settings: Settings
) -> Pages:
    """New pages, into which the workload was loaded at other blocks."""
    source, group, tokens = workload.pages, case.group, workload.tokens - 5
    target = Pages(source.layout, tuple(torch.full_like(each, 255) for each in source.buffers))
    shards = [
        Shard(f"{rank}", 0, group, source.layout.row_bytes, rank) for rank in range(group.dcp)
    ]
    schema = Schema.of(Geometry((group,), case.slot_tokens), shards)
    scope = schema.scope(case.name, shards[:1])
    chain = Chain(derive_key(uuid.uuid4().hex), range(tokens), case.slot_tokens)
    keys, point = chain.keys(tokens), schema.point(chain, tokens, PointKind.END)

    store = StoreJob(keys, 0, [workload.table], [Snapshot(point, [workload.table])])
    with closing(Mover(settings, schema, scope, [(shards[0], source)], storer)) as mover:
        stored = mover.store(store).result()
    load = LoadJob(keys, point, range(tokens), [workload.table[::-1]])
    with closing(Mover(settings, schema, scope, [(shards[0], target)], loader)) as mover:
        if not (stored.ok and mover.load(load).result().ok):
            raise KVPlugError(f"a store or a load of {case.name} failed")
    return target


def check_order(copier: Copier, machine: Machine, overlaps: bool) -> None:
    """A copy must wait for the work before its event and, if it `overlaps`, for no later work."""
    workload = Workload(_SMALL, 1, machine.device)
    copies, buffer = workload.copies(), workload.pages.buffers[0]
    memory = backed_memory(workload.pool_bytes)
    copier.prepare(memory)
    first_layer = torch.frombuffer(memory.view, dtype=torch.uint8)[: workload.slot_bytes // 2]
    buffer.fill_(0)  # Loads the kernel now: doing so later would wait for the stream.

    with ThreadPoolExecutor(1) as thread:
        machine.fill_late(buffer, 7)
        thread.submit(copier.store, memory, copies, copier.mark()).result()
        if not first_layer.eq(7).all():
            raise KVPlugError("a store read pages before the compute stream had written them")

        machine.fill_late(buffer, 9)
        thread.submit(copier.load, memory, copies, (), copier.mark()).result()
        machine.synchronize()
        if not buffer[_SMALL.layer[0].page_stride_bytes :].eq(7).all():
            raise KVPlugError("a load was overwritten by earlier work on the compute stream")

        if overlaps:
            spare, mark = torch.empty_like(buffer), copier.mark()
            machine.fill_late(spare, 0)
            thread.submit(copier.store, memory, copies, mark).result()
            if not machine.is_busy():
                raise KVPlugError("a store waited for later work on the compute stream")
            machine.synchronize()


def check_capture(copier: Copier, machine: Machine) -> None:
    """Pinning and copying on another thread must leave a graph capture valid."""
    workload = Workload(_SMALL, 1, machine.device)
    memory = backed_memory(workload.pool_bytes)
    counter = torch.zeros(1, device=machine.device).add_(0)

    def work() -> None:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(copier.prepare, memory).result()
            thread.submit(copier.store, memory, workload.copies()).result()
        counter.add_(1)

    machine.capture(work)()
    if counter.item() != 1 or not any(memory.view):
        raise KVPlugError("a graph capture or a store beside it had no effect")
