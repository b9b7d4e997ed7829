"""Request options, through a real server's API."""

import pytest

from tests.engine.turns import computed_tokens, next_turn
from tests.support.vllm_server import RIGHT_GAP, tokens

pytestmark = pytest.mark.engine


def test_a_request_opts_out_and_the_next_is_told_why_it_missed(engine):
    def ask(prompt, **params):
        answer = engine.complete(prompt, kv_transfer_params={"kvplug": {"explain": True}} | params)
        engine.forget()
        return answer, answer.kv_transfer_params["kvplug"]

    secret, _ = ask(tokens(300, "options"), **{"lmcache.skip_save": True})
    missed, told = ask(next_turn(secret))
    assert (missed.reused, told["matched_tokens"], told["cause"]) == (0, 0, "not_stored")

    hit, told = ask(next_turn(missed), max_offload_tokens=0)
    assert hit.reused == told["resumed_tokens"] == computed_tokens(missed)
    assert (told["tier"], told["kind"]) == ("pool", "end")
    unloaded, told = ask(hit.prompt, max_load_tokens=0)
    assert (unloaded.reused, told["cause"]) == (0, "not_allowed")
    assert hit.gap(unloaded) < RIGHT_GAP
