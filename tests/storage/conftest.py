import pytest

from tests.support.records import Shelf
from vllm_kvplug.storage.backends import open_tier


@pytest.fixture
def shelf():
    return Shelf()


@pytest.fixture
def backend(request, tmp_path, monkeypatch):
    """A running backend, of the class that the test names as an indirect parameter."""
    backend = request.param(tmp_path)
    for name, value in backend.env().items():
        monkeypatch.setenv(name, value)
    try:
        backend.start()
        yield backend
    finally:
        backend.close()


@pytest.fixture
def open_on_shelf(shelf):
    """Opens tiers, and closes them when the test ends."""
    tiers = []
    yield lambda spec: tiers.append(open_tier(spec, shelf.memory)) or tiers[-1]
    for tier in tiers:
        tier.close()


@pytest.fixture
def tier(backend, open_on_shelf):
    return open_on_shelf(backend.spec)
