import pytest

from tests.support.pools import PoolProcess


@pytest.fixture
def pool():
    """A real pool of 64 MiB, on a socket of its own."""
    with PoolProcess() as process:
        yield process
