"""Real vLLM servers of one model, side by side: alone, with kvplug, and with LMCache."""

import json
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.pools import PoolProcess, free_port
from tests.support.servers import ServerProcess
from tests.support.vllm_server import VllmServer, connector_flags

OWN, KVPLUG, LMCACHE = "vLLM's own cache", "kvplug", "LMCache"
LMCACHE_COMMAND = Path(__file__).parents[1] / ".venv-lmcache/bin/lmcache"
QUIET = {"LMCACHE_TRACK_USAGE": "false", "LMCACHE_LOG_LEVEL": "WARNING", "DO_NOT_TRACK": "1"}
CACHE_GIB = 2
SETTLE_S = 0.3


@contextmanager
def contenders(model, *flags):
    """The servers, by name."""
    with ExitStack() as stack:

        def start(*own_flags):
            server = VllmServer(model, *flags, *own_flags, max_tokens=4096, env=QUIET)
            return stack.enter_context(server)

        pool = stack.enter_context(PoolProcess(size=f"{CACHE_GIB}GiB"))
        ours = start(*connector_flags(pool))
        port = stack.enter_context(_lmcache_server(ours.block_tokens))
        block = "--block-size", ours.block_tokens
        yield {OWN: start(*block), KVPLUG: ours, LMCACHE: start(*block, *_lmcache_flags(port))}


def first_token(servers, name, prompt):
    """One token, timed. A connector's engine forgets first, so that the hit is the connector's."""
    time.sleep(SETTLE_S)  # LMCache does not say when its stores have ended.
    if name != OWN:
        servers[name].forget()
    return servers[name].complete(prompt, 1, logprobs=None)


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
