"""No one store can take the pool."""

import random

import pytest

from vllm_kvplug.prefix.entries import Part, Scope
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.session import Session


def session_of(pool, chunk_bytes, name=""):
    return Session(pool, Scope("", 256, (Part(f"{name} {chunk_bytes}", chunk_bytes),), False))


def serve(session, chain, step_chunks=32):
    """As an engine does: look up, then store after each prefill step."""
    for done in range(session.match(chain).resident_chunks, len(chain) - 1, step_chunks):
        session.reserve(chain[: done + step_chunks + 1], done, [], [0]).commit()
    return session.resident_chunks(chain)


@pytest.mark.slow
@pytest.mark.parametrize("small_bytes", [3000, 20 << 10])
def test_a_large_object_among_small_ones_evicts_little_more_than_its_size(small_bytes):
    pool, rng, large_bytes = Pool(small_bytes * 15_000), random.Random(0), small_bytes * 360
    small, large = session_of(pool, small_bytes), session_of(pool, large_bytes)
    chats = [[bytes(32)] for _ in range(256)]
    while pool.counters.stored_bytes < 3 * pool.size_bytes:
        chat = rng.choice(chats)
        chat += [rng.randbytes(32) for _ in range(rng.randint(1, 8))]
        serve(small, chat)
        if rng.random() < 1 / 6:
            del chat[1:]
    for _ in range(5):
        evicted_bytes = pool.counters.evicted_bytes
        assert serve(large, [bytes(32), rng.randbytes(32)]) == 1
        assert pool.counters.evicted_bytes - evicted_bytes <= 4 * large_bytes
        assert pool.stats().used_bytes >= 0.9 * pool.size_bytes


@pytest.mark.parametrize("hot_prompts", [2, 25, 45])
def test_a_new_prompt_as_large_as_the_pool_spares_half_of_a_hot_set(hot_prompts):
    pool, rng = Pool(64 << 30), random.Random(0)
    quiet, noisy = (session_of(pool, 80 << 20, name) for name in ("quiet", "noisy"))

    def new_chain(chunks):
        return [bytes(32), *(rng.randbytes(32) for _ in range(chunks))]

    hot = [new_chain(16) for _ in range(hot_prompts)]
    for chain in hot * 4:
        serve(quiet, chain)
        serve(noisy, new_chain(2))
    before = sum(map(quiet.resident_chunks, hot))
    first_try = serve(noisy, giant := new_chain(1024))
    assert sum(map(quiet.resident_chunks, hot)) >= before / 2 > 0
    assert first_try >= 409
    # A prompt that comes again has earned more room.
    assert serve(noisy, giant) == 819
