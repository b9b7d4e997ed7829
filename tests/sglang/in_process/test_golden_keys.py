"""Caches and requests beyond the real servers' keep the first release's keys and labels."""

from pathlib import Path

import pytest

from tests.sglang.in_process.test_ranks import on_ranks
from tests.support.golden_keys import DiskPool, prompt
from tests.support.sglang_rig import Rank

pytestmark = pytest.mark.sglang

GOLDEN = Path(__file__).with_name("golden_keys.json")
# The family, the TP size, the DCP size, the pools' options and the request's fields.
DEPLOYMENTS = {
    "dense": ("dense", 1, 1, {}, {}),
    "head-major": ("dense", 1, 1, {"kv_cache_layout": "hnd"}, {}),
    "salt-and-adapter": ("dense", 1, 1, {}, {"cache_salt": "tenant", "lora_id": "adapter"}),
    "repeated-heads-tp4": ("dense", 4, 1, {}, {}),
    "window-tp2": ("window", 2, 1, {}, {}),
    "hybrid-tp2": ("small-gdn", 2, 1, {}, {}),
    "mla-dcp2": ("mla", 2, 2, {}, {}),
}


@pytest.fixture(scope="module")
def disk_pools(tmp_path_factory):
    """For one rank and for several: a deployment that reads a sibling has nothing to store."""
    with (
        DiskPool(tmp_path_factory.mktemp("tier")) as single,
        DiskPool(tmp_path_factory.mktemp("tier")) as several,
    ):
        yield single, several


def serve(pool, family, tp, dcp, pools, request):
    with Rank(pool, family, "--tp-size", tp, "--dcp-size", dcp, pools=pools) as rank:
        rank.serve(prompt(600), **request)


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_keys_and_labels_are_the_releases(name, disk_pools):
    _, tp, *_ = deployment = DEPLOYMENTS[name]
    disk_pool = disk_pools[tp > 1]
    on_ranks([disk_pool] * tp, serve, *deployment)
    disk_pool.assert_stored_as_released(GOLDEN, name)
