"""The connector with nothing else started or configured."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.engine.turns import assert_resumes, wait_for_hits
from tests.support.pools import NEWER_KVPLUG, PoolProcess
from tests.support.vllm_server import CONNECTOR, VllmServer, connector_flags, tokens

pytestmark = pytest.mark.engine


def test_engines_race_to_start_one_pool_over_a_stale_socket_and_again_when_it_dies(hybrid):
    with PoolProcess(start=False) as pool, ExitStack() as stack, ThreadPoolExecutor() as threads:
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(str(pool.socket))
        config = CONNECTOR | {"kv_connector_extra_config": {"pool_size": "64MiB"}}
        command = [hybrid, "--kv-transfer-config", json.dumps(config)]

        def start(_):
            return stack.enter_context(
                VllmServer(*command, env={"KVPLUG_SOCKET": str(pool.socket)})
            )

        def assert_they_share(seed):
            list(threads.map(wait_for_hits, engines))
            first = engines[0].complete(tokens(700, seed), 20)
            engines[0].forget()
            assert_resumes(engines[1], first)

        engines = list(threads.map(start, range(2)))
        assert_they_share("first pool")
        os.kill(pool.stats().pid, signal.SIGKILL)
        assert_they_share("second pool")


def test_a_pool_of_another_version_stops_start_up_and_says_what_to_do(hybrid):
    with (
        PoolProcess(command=NEWER_KVPLUG) as pool,
        pytest.raises(RuntimeError, match="kvplug stop"),
    ):
        VllmServer(hybrid, *connector_flags(pool))
