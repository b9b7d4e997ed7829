import pytest

from tests.support.conversations import POINTS, TOKENS
from tests.support.dict_tier import DictTier, TieredPool


@pytest.fixture
def pool_on():
    pools = []
    yield lambda *tiers, **options: pools.append(TieredPool(*tiers, **options)) or pools[-1]
    for pool in pools:
        pool.close()


@pytest.fixture
def filled(pool_on):
    """A new tier over what another pool has written."""

    def fill(tokens=TOKENS, points=POINTS, scope=None, name="dict", stored=None):
        pool = pool_on(tier := DictTier(stored=stored))
        pool.talker(scope).store(tokens, points)
        pool.drain()
        return DictTier(name, tier.stored)

    return fill
