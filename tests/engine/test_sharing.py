"""One engine resumes what another computed: on another host, from disk, in other blocks."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.engine.turns import assert_resumes, next_turn, plug, wait_for_hits
from tests.support.clusters import mooncake_pools, peer_pools, wait_for_writes
from tests.support.controls import memory_of, zeroed
from tests.support.forked_vllm import ForkedVllm
from tests.support.pools import PoolProcess, wait_until
from tests.support.tiny_models import build_tiny_model, wait_out_the_second
from tests.support.vllm_server import (
    ENVIRONMENT,
    RIGHT_GAP,
    connector_flags,
    started_together,
    tokens,
)

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(("pools", "scheme"), [(peer_pools, "tcp"), (mooncake_pools, "mooncake")])
def test_an_engine_on_its_own_pool_resumes_anothers_conversation(engines, pools, scheme):
    with pools() as (source, reader):
        plug(engines[0], source)
        plug(engines[1], reader)
        first = engines[0].complete(tokens(3000, scheme), 20)
        engines[0].forget()
        wait_for_writes(source)
        assert assert_resumes(engines[1], first).reused == 3019
        (tier,) = reader.stats().tiers
        assert tier.startswith(scheme)
        assert engines[1].metric("vllm:kvplug_hit_tokens_total", tier=tier) == 3019


def test_the_disk_outlives_engine_and_pool_and_a_flipped_bit_is_recomputed(hybrid, tmp_path):
    with PoolProcess("--storage", f"lmcache+fs://{tmp_path}") as pool:
        command = [hybrid, *connector_flags(pool)]
        with ForkedVllm(*command) as engine:
            first = engine.complete(tokens(3000, "disk"), 20)
            engine.forget()
            wait_for_writes(pool)
        pool.restart()
        with ForkedVllm(*command) as engine:
            resumed = assert_resumes(engine, first)
            engine.forget()
            wait_for_writes(pool)

            pool.kill()
            for path in tmp_path.rglob("*.data"):
                data = bytearray(path.read_bytes())
                data[len(data) * 3 // 4] ^= 1
                path.write_bytes(data)
            pool.start()
            wait_for_hits(engine)
            answer = engine.complete(resumed.prompt)
            assert answer.reused == 0
            assert answer.gap(resumed) < RIGHT_GAP
            (tier,) = pool.stats().tiers.values()
            assert tier["damaged_records"] > 0
            assert_reset_external_removes_nothing_and_says_so(engine, pool, answer)


def assert_reset_external_removes_nothing_and_says_so(engine, pool, earlier):
    """It spoils the engine for other tests."""
    engine.forget()
    entries = pool.stats().entries
    assert engine.http.post("/reset_prefix_cache?reset_external=true").json()["success"]
    wait_until(lambda: pool.stats().private_engines == 1)
    assert pool.stats().entries == entries
    assert "private namespace" in engine.log
    assert engine.complete(next_turn(earlier)).reused == 0


def test_tp2_resumes_exactly_in_an_engine_with_another_block_size(hybrid, pool):
    start = partial(ForkedVllm, hybrid, "--tensor-parallel-size", 2, *connector_flags(pool))
    with started_together(*(partial(start, "--block-size", n) for n in (384, 640))) as engines:
        assert [engine.block_tokens for engine in engines] == [384, 640]
        first, other = (engines[0].complete(tokens(1500, seed), 20) for seed in ("one", "other"))
        engines[0].forget()
        assert_resumes(engines[0], other)
        resumed = assert_resumes(engines[1], first)
        engines[1].forget()
        with zeroed(memory_of(pool)):
            assert engines[1].complete(resumed.prompt).gap(resumed) > RIGHT_GAP


def test_weights_are_known_by_their_contents_not_their_path(engine, pool, hybrid, tmp_path):
    """The second and third engines are an `LLM` in a script, which stops stepping at its end."""
    shutil.copytree(hybrid, tmp_path, dirs_exist_ok=True)
    wait_out_the_second()
    first = engine.complete(tokens(700, "weights"), 1)
    engine.forget()
    reused, second = generate_offline(tmp_path, pool, next_turn(first))
    assert reused == 700
    assert engine.complete([*second, 11]).reused == len(second) - 1

    build_tiny_model("light-gdn", tmp_path, seed=1)
    assert generate_offline(tmp_path, pool, [*second, 12])[0] == 0


def generate_offline(model, pool, prompt):
    """The tokens reused, and the transcript."""
    command = [sys.executable, Path(__file__).with_name("offline.py"), "--model", model]
    command += connector_flags(pool)
    printed = subprocess.check_output(
        list(map(str, command)), input=json.dumps(prompt), text=True, env=os.environ | ENVIRONMENT
    )
    return json.loads(printed.partition("RESULT ")[2].splitlines()[0])
