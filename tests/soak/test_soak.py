import pytest

from tests.soak.growth import grown, trends
from tests.soak.run import soak
from tests.support.pools import kvplug_after


@pytest.mark.slow
def test_a_minute_of_kills_gives_no_wrong_byte_no_hang_and_no_growth():
    report = soak(seconds=55, kills=30, seed=1)
    print(report)
    assert report["failures"] == []
    assert (report["pool_kills"], report["client_kills"]) == (10, 20)
    assert report["client_kills_with_slots_held"]
    assert report["resizes"]
    assert report["entries_kept_by_restarts"]
    assert report["tier_hits"]
    assert report["faults"]
    assert report["cleared_entries"]


@pytest.mark.slow
def test_a_pool_that_publishes_unfinished_slots_fails_the_soak():
    careless = kvplug_after(
        "from vllm_kvplug.shm.leases import Lease; Lease.release = Lease.commit"
    )
    report = soak(seconds=120, kills=180, seed=1, command=careless, disk=False)
    assert "a load had wrong bytes" in report["failures"]


@pytest.mark.slow
def test_a_pool_that_keeps_what_was_cleared_fails_the_soak():
    careless = kvplug_after("from vllm_kvplug.shm.pool import Pool; Pool.drop = lambda *_: []")
    report = soak(seconds=120, kills=180, seed=1, command=careless, disk=False)
    assert "a load had cleared bytes" in report["failures"]


def test_a_steady_leak_counts_as_growth_but_warming_up_and_bursts_do_not():
    samples = [
        {"memory_kib": 20_000 * min(n, 20), "descriptors": 9 + n // 3, "threads": 4 + n % 9}
        for n in range(100)
    ]
    assert grown(trends(samples)) == ["descriptors"]
