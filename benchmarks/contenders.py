"""Real vLLM servers of one model, side by side: alone, with kvplug, and with LMCache."""

import json
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from tests.support.forked_vllm import ForkedVllm
from tests.support.pools import PoolProcess, free_port
from tests.support.servers import ServerProcess
from tests.support.vllm_server import VllmServer, connector_flags, started_together

OWN, KVPLUG, LMCACHE = "vLLM's own cache", "kvplug", "LMCache"
LMCACHE_COMMAND = Path(__file__).parents[1] / ".venv-lmcache/bin/lmcache"
QUIET = {"LMCACHE_TRACK_USAGE": "false", "LMCACHE_LOG_LEVEL": "WARNING", "DO_NOT_TRACK": "1"}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # As in a forked engine.
CACHE_GIB = 2
ENGINES_METHOD = """\
Each engine runs in bf16 on one thread. Servers without kvplug get kvplug's block size as
`--block-size`: otherwise vLLM 0.32's CPU platform ends a hybrid's prefill steps inside blocks."""
LMCACHE_METHOD = """\
LMCache is `LMCacheMPConnector` with `lmcache server`, chunks of one block (its smallest), shared
memory, `save_decode_cache` and `eager_prefetch`."""


@contextmanager
def contenders(model, *flags, rivals):
    """Running servers by name: kvplug's, and one per entry of `rivals`, a name and its own flags.

    The rival named `LMCACHE` gets LMCache's connector, and the others get no connector. Every
    server gets `flags`.
    """
    options = {"max_tokens": 4096, "env": QUIET | ONE_THREAD}
    with ExitStack() as stack:
        pool = stack.enter_context(PoolProcess(size=f"{CACHE_GIB}GiB"))
        ours = stack.enter_context(ForkedVllm(model, *flags, *connector_flags(pool), **options))
        starts = []
        for name, own_flags in rivals.items():
            kind, own_flags = ForkedVllm, ["--block-size", ours.block_tokens, *own_flags]
            if name == LMCACHE:
                kind = VllmServer  # A forked engine fails to start once LMCache is imported.
                port = stack.enter_context(_lmcache_server(ours.block_tokens))
                own_flags += _lmcache_flags(port)
            starts.append(partial(kind, model, *flags, *own_flags, **options))
        theirs = stack.enter_context(started_together(*starts))
        yield {KVPLUG: ours} | dict(zip(rivals, theirs, strict=True))


@contextmanager
def _lmcache_server(block_tokens):
    """With the smallest chunk that LMCache allows: one block."""
    port, http_port = free_port(), free_port()
    command = [LMCACHE_COMMAND, "server", "--host", "127.0.0.1", "--port", port]
    command += ["--http-host", "127.0.0.1", "--http-port", http_port, "--disable-observability"]
    command += ["--l1-size-gb", CACHE_GIB, "--no-l1-use-lazy", "--eviction-policy", "LRU"]
    command += ["--supported-transfer-mode", "auto", "--shm-name", name := f"kvplug-bench-{port}"]
    command += ["--chunk-size", block_tokens]
    try:
        with ServerProcess(command, http_port, QUIET, "/healthcheck"):
            yield port
    finally:
        for segment in Path("/dev/shm").glob(f"*{name}*"):
            segment.unlink()


def _lmcache_flags(port):
    settings = {"host": "tcp://127.0.0.1", "port": port, "save_decode_cache": True}
    settings["eager_prefetch"] = True
    config = {
        "kv_connector": "LMCacheMPConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {f"lmcache.mp.{name}": v for name, v in settings.items()},
    }
    return ["--kv-transfer-config", json.dumps(config)]
