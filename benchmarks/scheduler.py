"""What the connector costs vLLM's scheduler: `python -m benchmarks.scheduler`.

The scheduler, the connector and the pool are real; the model is the rig's. Needs 5 GiB of memory.
"""

import contextlib
import random
import statistics
import time
from unittest import mock

from benchmarks.spread import Spread
from tests.support.pools import PoolProcess
from tests.support.rig.blueprint import HYBRID, Blueprint, Layer, tokens
from tests.support.rig.engine import Engine
from vllm_kvplug.prefix import keys
from vllm_kvplug.rpc.protocol import Commit, Reserve

PROMPT_TOKENS = 131_072
CHUNK_TOKENS = 256
OBJECTS = 1_000_000
RUNNING_REQUESTS = 256

# Rows of 8 bytes, so that a chunk is one page of the pool.
_SLIM = Blueprint(
    (Layer(heads=1, dim=2),),
    block=256,
    blocks=600,
    args={"max_model_len": 140_000, "max_num_batched_tokens": 140_000},
    settings={"chunk_tokens": CHUNK_TOKENS},
)
_BUSY = HYBRID.but(
    blocks=6000, max_num_seqs=RUNNING_REQUESTS, max_num_batched_tokens=8192, async_scheduling=True
)


def _fill(pool, scope):
    client, rng = pool.client(scope), random.Random(0)
    for _ in range(OBJECTS // 500):
        chain = [bytes(32), *(rng.randbytes(32) for _ in range(500))]
        client.call(Commit(client.call(Reserve(chain, 0, [], [0])).lease))
    assert pool.stats().entries >= OBJECTS


def _look_up(engine, prompt):
    """A lookup's time over that of hashing the prompt, and the hashes of asking again."""
    job = engine.submit(prompt)
    request = engine.scheduler.requests[job.id]
    look_up = engine.scheduler.connector.get_num_new_matched_tokens

    started = time.perf_counter()
    keys.Chain(bytes(32), request.all_token_ids, CHUNK_TOKENS).keys(PROMPT_TOKENS)
    hashed = time.perf_counter()
    while look_up(request, 0)[0] is None:
        pass
    answered = time.perf_counter()
    with mock.patch.object(keys, "blake3", wraps=keys.blake3) as hasher:
        look_up(request, 0)

    engine.abort(job)
    engine.drain()
    return {
        "ratio": (answered - hashed) / (hashed - started),
        "ms": 1000 * (answered - hashed),
        "hashes_again": hasher.call_count,
    }


def lookups(rounds=21):
    with PoolProcess(size="4GiB") as pool, Engine(_SLIM, pool) as engine:
        stored = engine.run(tokens(PROMPT_TOKENS)).prompt
        _fill(pool, *engine.executor.deployment.scopes.values())
        assert engine.run(stored).reused == PROMPT_TOKENS - 1
        engine.forget()
        results = {"new": [], "stored": []}
        for seed in range(1, rounds + 1):
            results["new"].append(_look_up(engine, tokens(PROMPT_TOKENS, seed)))
            results["stored"].append(_look_up(engine, stored))
    return {
        name: {figure: Spread.of(row[figure] for row in rows) for figure in rows[0]}
        for name, rows in results.items()
    }


class _TimedEngine:
    """An engine whose requests are all decoding."""

    def __init__(self, engine):
        self._engine, self._seconds = engine, 0.0
        jobs = [engine.submit(tokens(60, seed), 900) for seed in range(RUNNING_REQUESTS)]
        engine.step_until(lambda: all(len(job.reply) > 2 for job in jobs))
        engine.model.step = lambda run, *_: _next_token(run)
        scheduler = engine.scheduler
        scheduler.schedule = self._timed(scheduler.schedule)
        scheduler.update_from_output = self._timed(scheduler.update_from_output)

    def seconds_in_the_scheduler(self):
        self._seconds = 0.0
        self._engine.step()
        assert len(self._engine.scheduler.running) == RUNNING_REQUESTS
        return self._seconds

    def _timed(self, method):
        def timed(*args):
            started = time.thread_time()
            result = method(*args)
            self._seconds += time.thread_time() - started
            return result

        return timed


def _next_token(run):
    """In place of the rig's checks, which take far longer than the scheduler."""
    run.known += 1
    return [run.script.tokens[run.known - 1]]


def decode_steps(rounds=8, steps=50):
    ratios, milliseconds = [], []
    with PoolProcess() as pool:
        for turn in range(rounds):
            roles = ["kv_both", None][:: 1 if turn % 2 else -1]
            with contextlib.ExitStack() as stack:
                engines = {
                    role: _TimedEngine(stack.enter_context(Engine(_BUSY.but(role=role), pool)))
                    for role in roles
                }
                rows = [
                    {role: engine.seconds_in_the_scheduler() for role, engine in engines.items()}
                    for _ in range(steps)
                ]
            ratios.append(statistics.median(row["kv_both"] / row[None] for row in rows))
            milliseconds.append(1000 * statistics.median(row["kv_both"] for row in rows))
    return {"ratio": Spread.of(ratios), "ms": Spread.of(milliseconds)}


def measure():
    return {**lookups(), "decode": decode_steps()}


# Targets: a lookup takes under 3 times the hashing, and a decode step under 1.03 times the
# baseline.
def report():
    figures = measure()
    new, stored, decode = (figures[name] for name in ("new", "stored", "decode"))
    again = max(new["hashes_again"].high, stored["hashes_again"].high)
    return f"""\
| work | time, ms | baseline | time / baseline |
|---|---|---|---|
| look up {PROMPT_TOKENS:,} new tokens | {new["ms"]} | hashing the tokens | {new["ratio"]} |
| the same, as a full hit | {stored["ms"]} | hashing the tokens | {stored["ratio"]} |
| a decode step, {RUNNING_REQUESTS} running requests | {decode["ms"]} | no connector | \
{decode["ratio"]:.3f} |

vLLM's real scheduler runs over a simulated model. A lookup is timed until its answer is back from
a pool process that holds {OBJECTS:,} objects. A lookup repeated for the same request computes
{again} hashes. A decode step is the CPU time of `schedule` and `update_from_output` for a hybrid
with async scheduling, on two engines that alternate; each round reports its median step.
"""


if __name__ == "__main__":
    print(report())
