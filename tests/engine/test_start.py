"""The connector with nothing else started or configured."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.turns import assert_resumes, wait_for_hits
from tests.support.forked_vllm import ForkedVllm
from tests.support.pools import NEWER_KVPLUG, PoolProcess
from tests.support.tiny_models import build_tiny_model
from tests.support.vllm_server import (
    CONNECTOR,
    VllmServer,
    connector_flags,
    started_together,
    tokens,
)

pytestmark = pytest.mark.engine


def test_engines_race_to_start_one_pool_over_a_stale_socket_and_again_when_it_dies(tmp_path):
    hybrid = build_tiny_model("light-gdn", tmp_path, avoid_amx=True)
    config = CONNECTOR | {"kv_connector_extra_config": {"pool_size": "64MiB"}}

    def start():
        env = {"KVPLUG_SOCKET": str(pool.socket)}
        return VllmServer(hybrid, "--kv-transfer-config", json.dumps(config), env=env)

    def assert_they_share(engines, seed):
        with ThreadPoolExecutor() as threads:
            list(threads.map(wait_for_hits, engines))
        first = engines[0].complete(tokens(700, seed), 20)
        engines[0].forget()
        assert_resumes(engines[1], first)

    with PoolProcess(start=False) as pool:
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(str(pool.socket))
        with started_together(start, start) as engines:
            assert_they_share(engines, "first pool")
            os.kill(pool.stats().pid, signal.SIGKILL)
            assert_they_share(engines, "second pool")


def test_a_pool_of_another_version_stops_start_up_and_says_what_to_do(hybrid):
    with (
        PoolProcess(command=NEWER_KVPLUG) as pool,
        pytest.raises(RuntimeError, match="kvplug stop"),
    ):
        ForkedVllm(hybrid, *connector_flags(pool))
