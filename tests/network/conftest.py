import contextlib

import pytest

from tests.network.doubles import ShelfSource
from tests.support.clusters import SECRET
from tests.support.records import Shelf
from vllm_kvplug.storage.backends import open_tier
from vllm_kvplug.storage.peer.listener import Listener


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    ((name, value),) = SECRET.items()
    monkeypatch.setenv(name, value)
    return value.encode()


@pytest.fixture
def shelf():
    """The reader's memory."""
    return Shelf()


@pytest.fixture
def source():
    return ShelfSource(Shelf())


@pytest.fixture
def listener(source):
    with contextlib.closing(Listener("tcp://127.0.0.1:0", source)) as listener:
        yield listener


@pytest.fixture
def connect(shelf):
    """Opens tiers on the shelf, and closes them when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda url: stack.enter_context(contextlib.closing(open_tier(url, shelf.memory)))
