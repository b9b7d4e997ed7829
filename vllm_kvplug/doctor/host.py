"""Memory and its pages, the limit on locked memory, and RDMA devices."""

import os
import re
import resource
from pathlib import Path

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.daemon.backing import Backing, offers_huge_pages, usable_nodes
from vllm_kvplug.daemon.headroom import (
    SPARE_BYTES,
    available_bytes,
    choose_pool_bytes,
    default_pool_bytes,
)
from vllm_kvplug.doctor.finding import Finding, failed, ok, warning
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.shm.memory import PAGE_BYTES, create_memory
from vllm_kvplug.shm.stats import PoolStats
from vllm_kvplug.sizes import format_size
from vllm_kvplug.storage.verbs import active_ports

_CAP_IPC_LOCK = 14
_VERBS_FILES = Path("/dev/infiniband")


def pool_bytes(settings: Settings, running: PoolStats | None) -> int:
    if running:
        return running.size_bytes
    return settings.pool_size or default_pool_bytes(available_bytes())


def check_memory(settings: Settings, running: PoolStats | None) -> Finding:
    free_bytes, size = available_bytes(), format_size(pool_bytes(settings, running))
    if running:
        detail = f"the pool has {size}, and {format_size(free_bytes)} more is free"
        if free_bytes < SPARE_BYTES:
            return warning("memory", detail, "Lower pool_size, or raise the memory limit.")
        return ok("memory", detail)
    try:
        choose_pool_bytes(settings.pool_size, free_bytes)
    except ConfigError as error:
        detail, _, fix = str(error).partition(": ")
        return failed("memory", detail, f"{fix[0].upper()}{fix[1:]}.")
    return ok("memory", f"a pool of {size} fits in the {format_size(free_bytes)} that is free")


def check_pages(settings: Settings) -> Finding:
    """Tries what a pool with these settings would do."""
    try:
        nodes = Backing(create_memory(PAGE_BYTES), False, settings.numa_nodes).nodes
    except ConfigError as error:
        return failed("pages", str(error), "Change numa_nodes, or leave it out.")
    is_huge = settings.huge_pages and offers_huge_pages()
    place = f"on NUMA node{'s' * (len(nodes) > 1)} {','.join(map(str, nodes))}"
    detail = f"{'huge' if is_huge else 'small'} pages, {place if nodes else 'wherever they fall'}"
    if not nodes and len(usable_nodes()) > 1:
        fix = "To spread the pool over the NUMA nodes, give its container the capability SYS_NICE."
        return warning("pages", detail, fix)
    if settings.huge_pages and not is_huge:
        return ok("pages", f"{detail}; huge ones need Linux 6.1 with transparent huge pages")
    return ok("pages", detail)


def check_memlock(settings: Settings, size_bytes: int) -> Finding:
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit_bytes == resource.RLIM_INFINITY or _may_lock_any_amount():
        return ok("memlock", "unlimited")
    limit = format_size(limit_bytes)
    if limit_bytes > size_bytes:
        return ok("memlock", limit)
    offers_rdma = settings.listen and "://" not in settings.listen and active_ports()
    if not (_needs_rdma(settings) or offers_rdma):
        return ok("memlock", f"{limit}; only RDMA needs more")
    return (failed if _needs_rdma(settings) else warning)(
        "memlock",
        f"{limit}, but RDMA locks the whole pool of {format_size(size_bytes)}",
        "Run the pool with `ulimit -l unlimited`, systemd's LimitMEMLOCK=infinity, "
        "or the container capability IPC_LOCK.",
    )


def check_rdma(settings: Settings) -> Finding:
    if not (ports := active_ports()):
        if not _needs_rdma(settings):
            return ok("rdma", "no active device, and these settings need none")
        fix = "Bring a port up (`rdma link` lists them), or use tcp://."
        return failed("rdma", "these settings need RDMA, and no device is active", fix)
    detail = ", ".join(f"{p.device}:{p.port} {p.link} {p.gigabits_per_s:g} Gb/s" for p in ports)
    if any(os.access(file, os.R_OK | os.W_OK) for file in _VERBS_FILES.glob("uverbs*")):
        return ok("rdma", detail)
    return (failed if _needs_rdma(settings) else warning)(
        "rdma",
        f"{detail}, but {_VERBS_FILES}/uverbs* cannot be opened",
        f"To use RDMA, load the module ib_uverbs, and pass {_VERBS_FILES} into a container.",
    )


def _needs_rdma(settings: Settings) -> bool:
    urls = [url for url in (*settings.storage, settings.listen) if isinstance(url, str)]
    return any(re.search(r"^rdma://|[?&]protocol=rdma", url, re.IGNORECASE) for url in urls)


def _may_lock_any_amount() -> bool:
    """Whether this process has CAP_IPC_LOCK, which has no effect inside a user namespace."""
    found = re.search(r"^CapEff:\s+(\w+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    ids = Path("/proc/self/uid_map")
    in_namespace = ids.exists() and ids.read_text().split() != ["0", "0", str((1 << 32) - 1)]
    return bool(found and int(found[1], 16) >> _CAP_IPC_LOCK & 1) and not in_namespace
