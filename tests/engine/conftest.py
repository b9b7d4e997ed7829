import json
from functools import cache, partial

import pytest

from tests.engine.turns import plug
from tests.support.forked_vllm import ForkedVllm
from tests.support.switchboard import Switchboard
from tests.support.tiny_models import build_tiny_model
from tests.support.vllm_server import connector_flags, started_together


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    return cache(lambda family: build_tiny_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def hybrid(model_of):
    return model_of("light-gdn")


@pytest.fixture(scope="session")
def running_engines(hybrid):
    def start(board):
        endpoint = f"ipc://{board.socket.with_name('events')}"
        events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": endpoint}
        flags = connector_flags(board, lookup_timeout=4, pool_timeout=4)
        flags += ["--kv-events-config", json.dumps(events)]
        engine = ForkedVllm(hybrid, *flags, cache_bytes=16 << 20, max_tokens=4096)
        engine.board, engine.events_endpoint = board, endpoint
        return engine

    with (
        Switchboard() as one,
        Switchboard() as other,
        started_together(partial(start, one), partial(start, other)) as engines,
    ):
        yield engines


@pytest.fixture
def engines(running_engines):
    """Two engines of the light hybrid that outlive the test, with empty caches and no pool."""
    for engine in running_engines:
        engine.board.pool = None
        engine.forget()
    return running_engines


@pytest.fixture
def engine(engines, pool):
    """One of them, using `pool`."""
    plug(engines[0], pool)
    return engines[0]
