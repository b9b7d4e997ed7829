"""Steps that the tests on real vLLM share."""

import os

from tests.support.pools import wait_until
from tests.support.vllm_server import RIGHT_GAP, tokens


def plug(engine, pool):
    """Put `pool` behind the engine's switchboard, and wait until the engine hits in it."""
    engine.board.pool = pool
    wait_for_hits(engine)


def wait_for_hits(engine):
    def hits():
        first = engine.complete(tokens(130, os.urandom(8)), 1)
        engine.forget()
        return engine.complete(next_turn(first), 1).reused == 130

    wait_until(hits)
    engine.forget()


def next_turn(answer, new_tokens=5):
    return answer.transcript + tokens(new_tokens, "next turn")


def computed_tokens(answer):
    """The last output token is sampled, but never run through the model."""
    return len(answer.transcript) - 1


def assert_resumes(engine, earlier):
    """The next turn reuses every computed token, and is right."""
    answer = engine.complete(next_turn(earlier))
    assert answer.reused == computed_tokens(earlier)
    assert answer.gap(engine.cold(answer.prompt)) < RIGHT_GAP
    return answer
