import os
import re
from pathlib import Path

import pytest

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.daemon.backing import Backing, offers_huge_pages, usable_nodes
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.shm.memory import HUGE_PAGE_BYTES, PAGE_BYTES, PoolMemory, create_memory


def lines_about(memory, file):
    text = Path("/proc/self", file).read_text()
    return text[re.search(f"^{memory.address:x}", text, re.MULTILINE).start() :]


@pytest.mark.parametrize("huge_pages", [True, False])
def test_a_client_maps_huge_pages_and_backing_them_changes_no_byte(huge_pages):
    setting = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    if not offers_huge_pages() or not re.search(r"\[(never|advise)\]", setting.read_text()):
        pytest.skip("this kernel gives huge pages to nobody, or to everybody")
    memory = create_memory(2 * HUGE_PAGE_BYTES + PAGE_BYTES)
    memory.view[:4] = b"kept"
    Backing(memory, huge_pages, None).fill(on_short=pytest.fail)
    assert memory.backed_bytes == memory.size_bytes
    client = PoolMemory(os.dup(memory.fd))
    assert bytes(client.view) == b"kept".ljust(memory.size_bytes, b"\0")
    huge_kib = int(re.search(r"ShmemPmdMapped:\s+(\d+)", lines_about(client, "smaps"))[1])
    assert huge_kib * 1024 == 2 * HUGE_PAGE_BYTES * huge_pages


def test_placement_belongs_to_the_memory_and_not_to_the_process_that_touches_it():
    memory = create_memory(PAGE_BYTES)
    if not Backing(create_memory(PAGE_BYTES), False, None).nodes:
        pytest.skip("this process may not place memory")
    assert "interleave" not in lines_about(memory, "numa_maps").split()[1]
    Backing(memory, False, usable_nodes()[:1])
    client = PoolMemory(os.dup(memory.fd))
    assert lines_about(client, "numa_maps").split()[1] == f"interleave:{usable_nodes()[0]}"


def test_the_default_nodes_leave_out_gpu_memory_and_what_the_cpuset_forbids(tmp_path):
    files = {
        "sys/devices/system/node/has_cpu": "0-3",
        "sys/devices/system/node/has_memory": "0-2,10,18",
        "proc/self/status": "Mems_allowed_list:\t1-18",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_nodes(tmp_path) == [1, 2]


def test_nodes_are_written_as_for_numactl_or_as_a_list():
    for nodes in ("0, 2-3", [0, 2, 3], ["3", "0", "2"]):
        assert Settings.parse({"numa_nodes": nodes}).numa_nodes == (0, 2, 3)
    for nodes in ("", [], "3-1", -1, "0-99999999", True):
        with pytest.raises(ConfigError, match="such as 0,1"):
            Settings.parse({"numa_nodes": nodes})
