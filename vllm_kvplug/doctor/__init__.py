"""The checks of `kvplug doctor`. They start no pool, and import no engine."""

from collections.abc import Iterator

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.doctor.finding import Finding
from vllm_kvplug.doctor.host import check_memlock, check_memory, check_pages, check_rdma, pool_bytes
from vllm_kvplug.doctor.pool import check_running_pool, check_socket
from vllm_kvplug.doctor.tiers import check_listen, check_pool_command, check_tiers
from vllm_kvplug.doctor.versions import check_versions


def run_checks(settings: Settings) -> Iterator[Finding]:
    yield from check_versions()
    yield from check_pool_command(settings)
    finding, running = check_socket(settings)
    yield finding
    if running:
        yield from check_running_pool(settings, running)
    yield check_memory(settings, running)
    yield check_pages(settings)
    yield check_memlock(settings, pool_bytes(settings, running))
    yield check_rdma(settings)
    yield from check_listen(settings)
    yield from check_tiers(settings)
