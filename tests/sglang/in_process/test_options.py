"""A request can opt out of the cache, and ask why it missed."""

import pytest

from tests.support.pools import wait_until
from tests.support.sglang_rig import Rank
from tests.support.vllm_server import tokens

pytestmark = pytest.mark.sglang

PROMPT = tokens(700, seed=0)


@pytest.mark.parametrize("family", ["dense", "small-gdn"])
def test_opting_out_of_storing_and_of_loading(pool, family):
    with Rank(pool, family) as rank:
        rank.serve(PROMPT, tokens(100, seed=1), custom_params={"kvplug_store": False})
        rank.evict_everything()
        rank.settle()
        assert pool.stats().entries == 0
        assert rank.serve(PROMPT) == 0
        rank.evict_everything()
        assert rank.serve(PROMPT, custom_params={"kvplug_load": False}) == 0
        rank.evict_everything()

        request = rank.enqueue(PROMPT, custom_params={"kvplug_explain": True})
        reused = rank.finish(request)
        (told,) = request.customized_info["kvplug"]
        assert (told["resumed_tokens"], told["tier"]) == (reused, "pool")
        assert reused > 600
        wait_until(lambda: pool.stats().counters.loaded_tokens == reused)
        assert pool.stats().counters.computed_tokens["not_allowed"] == 700
