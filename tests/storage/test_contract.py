"""What every tier must do, against its real store."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.storage.backends import S3, TIMEOUT_S, Backend, Disk, Redis, RedisTls, Table, eventually
from tests.storage.network_backends import Mooncake, Peer
from tests.support.records import record_id
from vllm_kvplug.errors import TierError
from vllm_kvplug.shm.slots import HEADER_BYTES
from vllm_kvplug.storage.record import Verdict, check
from vllm_kvplug.storage.tier import Record

BACKENDS = [Disk, Table, Redis, RedisTls, S3, Peer, Mooncake]

pytestmark = pytest.mark.slow


def on(applies):
    chosen = [backend for backend in BACKENDS if applies(backend)]
    return pytest.mark.parametrize("backend", chosen, indirect=True)


every = on(lambda backend: True)
writable = on(lambda backend: backend.writable)
killable = on(lambda backend: backend.kill is not Backend.kill)
freezable = on(lambda backend: hasattr(backend, "freeze"))


def returns(tier, shelf, records, pieces=1):
    """Whether the tier gives back exactly these records' bytes."""
    places = [shelf.blank(record, pieces) for record in records]
    if not all(tier.get(places, TIMEOUT_S)):
        return False
    assert [*map(shelf.payload, places)] == [*map(shelf.payload, records)]
    return True


def answers(tier):
    with contextlib.suppress(TierError):
        return tier.exists([record_id("probe")], TIMEOUT_S) == [False]


@every
@pytest.mark.parametrize(("pieces_out", "pieces_in"), [(1, 3), (4, 1)])
def test_mixed_sizes_return_whatever_their_extents(backend, tier, shelf, pieces_out, pieces_in):
    sizes = [1, 3584, 3585, 100_000, 100_000, 9_000_001]
    records = [shelf.sealed(n, size, pieces_out) for n, size in enumerate(sizes)]
    backend.seed(tier, shelf, records)
    assert returns(tier, shelf, records, pieces_in)


@every
def test_missing_keys_are_misses_among_hits(backend, tier, shelf):
    records = [shelf.sealed(n, 5000) for n in range(6)]
    backend.seed(tier, shelf, records[1::2])
    places = [shelf.blank(record) for record in records]
    assert tier.exists([record.id for record in records], TIMEOUT_S) == [False, True] * 3
    assert tier.get(places, TIMEOUT_S) == [False, True] * 3
    assert [*map(shelf.payload, places[1::2])] == [*map(shelf.payload, records[1::2])]
    assert tier.exists([records[1].id._replace(label="another shard")], TIMEOUT_S) == [False]


@every
def test_threads_each_get_their_own_bytes(backend, tier, shelf):
    records = [shelf.sealed(n, 50_000 + n % 3) for n in range(48)]
    backend.seed(tier, shelf, records)
    places = [shelf.blank(record) for record in records]
    with ThreadPoolExecutor(4) as threads:
        batches = [places[start : start + 4] for start in range(0, 48, 4)]
        assert all(threads.map(lambda batch: all(tier.get(batch, TIMEOUT_S)), batches))
    assert [*map(shelf.payload, places)] == [*map(shelf.payload, records)]


@every
def test_another_client_reads_what_was_stored(backend, tier, shelf, open_on_shelf):
    records = [shelf.sealed("kept", 20_000)]
    backend.seed(tier, shelf, records)
    assert returns(open_on_shelf(backend.spec), shelf, records)


@every
@pytest.mark.parametrize("stored_bytes", [5000, 30_000])
def test_a_record_of_another_size_is_never_valid(backend, tier, shelf, stored_bytes):
    stored, bystander = shelf.sealed("a", stored_bytes), shelf.sealed("b", 10_000)
    backend.seed(tier, shelf, [stored, bystander])
    place, guard = shelf.place(stored.id, 10_000), shelf.place(record_id("guard"), 40_000)
    (read,) = tier.get([place], TIMEOUT_S)
    assert check(shelf.memory.view, place) is Verdict.DAMAGED
    assert read or not tier.writable, "it must be reported, or it would never be replaced"
    assert not any(shelf.read(guard))
    assert returns(tier, shelf, [bystander])


@writable
def test_a_discarded_record_can_be_written_again(tier, shelf):
    record = shelf.sealed("again", 7000)
    assert tier.put([shelf.blank(record)], TIMEOUT_S) == [True]
    tier.discard([record.id, record_id("never stored")], TIMEOUT_S)
    assert tier.exists([record.id], TIMEOUT_S) == [False]
    assert tier.put([record], TIMEOUT_S) == [True]
    assert returns(tier, shelf, [record])


@writable
def test_a_scan_deletes_only_the_unwanted_or_says_that_it_cannot_list(backend, tier, shelf):
    records = [shelf.sealed(n, 5000) for n in range(6)]
    backend.seed(tier, shelf, records)
    unwanted = {shelf.read(record)[:HEADER_BYTES] for record in records[::2]}
    deleted = tier.delete_where(unwanted.__contains__)
    assert deleted == (None if isinstance(backend, Mooncake | Table) else 3)
    found = tier.get([shelf.blank(record) for record in records], TIMEOUT_S)
    assert found == [deleted is None, True] * 3


@writable
def test_markers_may_share_their_bytes(tier, shelf):
    ((offset, _),) = shelf.sealed("source", 1).extents
    markers = [Record(record_id(n), ((offset, 8),)) for n in range(3)]
    assert tier.put(markers, TIMEOUT_S) == [True] * 3
    assert tier.exists([record_id(n) for n in range(4)], TIMEOUT_S) == [True] * 3 + [False]


@freezable
def test_a_frozen_server_fails_a_read_that_never_lands_later(backend, tier, shelf):
    record = shelf.sealed("frozen", 300_000)
    backend.seed(tier, shelf, [record])
    assert returns(tier, shelf, [record])
    backend.freeze()
    place = shelf.blank(record)
    with pytest.raises(TierError):
        tier.get([place], 0.3)
    with pytest.raises(TierError):
        tier.exists([record.id], 0.3)
    backend.thaw()
    eventually(lambda: answers(tier))
    assert returns(tier, shelf, [record])
    time.sleep(0.2)
    assert not any(shelf.read(place))


@killable
def test_a_killed_server_is_an_error_until_it_restarts(backend, tier, shelf):
    before, after = shelf.sealed("before", 9000), shelf.sealed("after", 9000)
    backend.seed(tier, shelf, [before])
    backend.kill()
    with pytest.raises(TierError):
        tier.exists([after.id], 1)
    with pytest.raises(TierError):
        tier.get([shelf.blank(before)], 1)
    backend.start()
    eventually(lambda: answers(tier))
    backend.seed(tier, shelf, [after])
    assert returns(tier, shelf, [after])


@freezable
def test_a_server_may_start_after_its_tier(backend, shelf, open_on_shelf):
    backend.kill()
    tier = open_on_shelf(backend.spec)
    backend.start()
    eventually(lambda: answers(tier))
    records = [shelf.sealed("late", 100)]
    backend.seed(tier, shelf, records)
    assert returns(tier, shelf, records)
