"""Pairs of deployments that read each other's entries, and conversations between them."""

import pytest

from tests.support.pools import wait_until
from tests.support.rig.blueprint import (
    DENSE,
    KDA_HYBRID,
    tokens,
)
from tests.support.rig.topologies import MODELS

PROMPT = tokens(301)
NOT_STORED = {"sampling": {"extra_args": {"kv_transfer_params": {"kvplug": {"store": False}}}}}

WIDE = KDA_HYBRID.but(tp=4, dcp=2, interleave=4, conv_layout="DS")
NARROW = KDA_HYBRID.but(pp=2).with_settings(chunk_tokens=48)
PAIRED = {
    "dense": (DENSE.but(tp=4, dcp=2), DENSE.but(layout="LBHNC").with_settings(chunk_tokens=24)),
    "window": (MODELS["window"].but(tp=2), MODELS["window"].but(pp=2)),
    "kda": (WIDE, NARROW),
}
each_pair = pytest.mark.parametrize("pair", PAIRED.values(), ids=PAIRED)


def next_turn(job, seed=1):
    return job.text + tokens(70, seed)


def moves(writer, reader, prompt=PROMPT, **inputs):
    """Whether `reader` continues `writer`'s reply at its last token. Else it must load nothing."""
    first = writer.run(prompt, max_tokens=9, **inputs)
    second = reader.run(next_turn(first), max_tokens=3, **inputs)
    assert second.reused == len(first.text) - 1 or not second.loads
    return bool(second.loads)


def looked_up(engine, prompt, found_tokens):
    """A job whose lookup has ended, and whose load has not begun."""
    job = engine.submit(prompt, max_tokens=3)
    look_up = engine.scheduler.connector.get_num_new_matched_tokens
    assert wait_until(lambda: look_up(engine.scheduler.requests[job.id], 0)[0]) == found_tokens
    return job
