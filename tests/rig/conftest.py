import contextlib
import itertools
import logging

import pytest

from tests.support.pools import PoolProcess

_weights = itertools.count(1000, 1000)


@pytest.fixture(scope="session")
def shared_pool():
    with PoolProcess(size="256MiB") as process:
        yield process


@pytest.fixture
def start(shared_pool):
    """`start(blueprint, *pools)` gives an engine that is audited for leaks when the test ends.

    Each test has weights of its own, so on the shared pool it sees no other's entries.
    """
    from tests.support.rig.engine import Engine  # Importing vLLM takes seconds.

    weights, engines = next(_weights), []
    with contextlib.ExitStack() as stack:

        def start(blueprint, *pools):
            blueprint = blueprint.but(weights=weights + blueprint.weights)
            engines.append(stack.enter_context(Engine(blueprint, *pools or [shared_pool])))
            return engines[-1]

        yield start
        for engine in engines:
            engine.finish()
        for engine in engines:
            engine.audit()


@pytest.fixture
def own_pool():
    """`own_pool(size)` gives a pool that outlives the test's engines. List it before `start`."""
    with contextlib.ExitStack() as stack:
        yield lambda size="16MiB": stack.enter_context(PoolProcess(size=size))


@pytest.fixture
def warnings(start, caplog):
    """`warnings()` gives those that kvplug has logged."""
    from vllm_kvplug.engines.vllm.connector import log_through_vllm

    log_through_vllm()
    logger = logging.getLogger("vllm_kvplug")
    logger.addHandler(caplog.handler)
    yield lambda: [
        record.getMessage()
        for record in dict.fromkeys(caplog.records)  # One that also propagates is captured twice.
        if record.name.startswith(logger.name) and record.levelno >= logging.WARNING
    ]
    logger.removeHandler(caplog.handler)
