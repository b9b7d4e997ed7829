"""Clears, tenants and pins, under SGLang's radix cache."""

import pytest

from tests.support.commands import manage
from tests.support.pools import wait_until
from tests.support.sglang_rig import Rank
from tests.support.vllm_server import tokens

pytestmark = pytest.mark.sglang

PROMPT = tokens(700, seed=0)


@pytest.mark.parametrize("family", ["dense", "small-gdn"])
def test_a_tenant_is_cleared_with_its_running_request_and_another_pins(pool, family):
    def pinned_bytes(salt):
        (row,) = manage(pool, "ls", "--salt", salt)["contents"]
        return row["pinned_bytes"]

    with Rank(pool, family) as rank:
        rank.serve(PROMPT, cache_salt="reuses")
        rank.serve(PROMPT, cache_salt="stores", custom_params={"kvplug_pin": 600})
        rank.admit(running := rank.enqueue(PROMPT, cache_salt="cleared"))
        rank.settle()
        assert manage(pool, "clear", "--salt", "cleared", "--yes")["entries"]
        rank.reply(running, tokens(100, seed=1))
        assert manage(pool, "ls", "--salt", "cleared")["contents"] == []
        assert pinned_bytes("stores") > pinned_bytes("reuses") == 0

        rank.evict_everything()
        options = {"kvplug_pin": True, "kvplug_store": False}
        assert rank.serve(PROMPT, cache_salt="reuses", custom_params=options) > 600
        wait_until(lambda: pinned_bytes("reuses"))
        assert rank.serve(PROMPT, cache_salt="cleared") == 0
        rank.evict_everything()
        assert rank.serve(PROMPT, cache_salt="cleared") > 600
