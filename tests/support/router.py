"""The real `vllm-router` in front of a prefill and a decode server, as the example starts it."""

import os
from pathlib import Path

from tests.support.pools import free_port
from tests.support.servers import ServerProcess
from tests.support.vllm_server import VllmServer

ROOT = Path(__file__).parents[2]
FOR_DECODE = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(
    ["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]
)
"""The `kv_transfer_params` that vllm-router and llm-d's sidecar send to prefill."""


class Router(VllmServer):
    """It answers `complete` and `chat` as a server does. Their `reused` is prefill's hit."""

    def __init__(self, prefill, decode):
        port, urls = free_port(), (server.http.base_url for server in (prefill, decode))
        command = [ROOT / "examples/prefill_decode/router.sh", *urls, "--log-level", "warning"]
        command += ["--host", "127.0.0.1", "--port", port]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        env = {"PATH": f"{ROOT / '.venv-router/bin'}:{os.environ['PATH']}", "NO_PROXY": "127.0.0.1"}
        ServerProcess.__init__(self, command, port, env, "/health")


def computed_tokens(server):
    """The prompt tokens that it has run through its model, by vLLM's own count."""
    return server.metric("vllm:prompt_tokens_by_source_total", source="local_compute")


def nixl_environment():
    """Keeps one server's NIXL on loopback."""
    return {
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        "UCX_NET_DEVICES": "lo",
        "UCX_TLS": "tcp,self",
    }
