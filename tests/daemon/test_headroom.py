import re

import pytest

from vllm_kvplug.daemon.headroom import available_bytes, choose_pool_bytes
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.sizes import parse_size

GIB = 1 << 30


def version_2(folder, limit, usage_gib, cache_gib=0):
    stat = f"file 1\nactive_file 0\ninactive_file {cache_gib * GIB}\n"
    files = {"memory.max": limit, "memory.current": usage_gib * GIB, "memory.stat": stat}
    return {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}


VERSION_1 = {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 5 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 7\ntotal_inactive_file {GIB}\n",
}


@pytest.mark.parametrize(
    ("membership", "files", "free_gib"),
    [
        ("0::/", {}, 64),
        ("0::/pod", version_2("pod", "max", 1), 64),
        ("0::/pod", version_2("pod", 16 * GIB, 10, cache_gib=4), 10),
        ("0::/pod/box", version_2("pod", 8 * GIB, 6) | version_2("pod/box", 16 * GIB, 1), 2),
        ("0::/pod", version_2("pod", GIB, 2), 0),
        ("5:cpu:/\n4:memory:/docker/hidden\n0::/", VERSION_1, 4),
    ],
)
def test_free_memory_is_the_least_of_the_host_and_every_cgroup(
    tmp_path, membership, files, free_gib
):
    host = {"proc/meminfo": f"MemFree: 1 kB\nMemAvailable:  {64 << 20} kB\n"}
    for name, text in (host | {"proc/self/cgroup": membership} | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert available_bytes(tmp_path) == free_gib * GIB


def test_the_default_size_leaves_the_engine_most_of_the_memory():
    assert choose_pool_bytes(None, 64 * GIB) == 16 * GIB


def test_a_size_that_cannot_be_had_is_refused_with_one_that_can():
    with pytest.raises(ConfigError) as refusal:
        choose_pool_bytes(8 * GIB, 8 * GIB)
    suggested = parse_size(re.search(r"pool_size to (\S+)", str(refusal.value))[1])
    assert 7 * GIB < choose_pool_bytes(suggested, 8 * GIB) < 8 * GIB
