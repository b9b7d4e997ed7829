"""Each family of model, on a server that was killed and started again."""

from dataclasses import dataclass

import pytest

from tests.engine.turns import next_turn
from tests.support.controls import memory_of, written_by, zeroed
from tests.support.forked_vllm import ForkedVllm
from tests.support.pools import PoolProcess
from tests.support.tiny_models import SMOLLM2
from tests.support.vllm_server import (
    RIGHT_GAP,
    Answer,
    connector_flags,
    tokens,
)

pytestmark = pytest.mark.engine

# Without bf16 instructions float32 is seven times as fast, but the GDN kernel needs bf16.
FLOAT32 = ["--dtype", "float32"]
FLAGS = {
    "gdn": [],
    "window": FLOAT32,
    "local": FLOAT32,
    "dense": FLOAT32,
    "smollm2": FLOAT32,
    "mamba2": [*FLOAT32, "--no-enable-prefix-caching"],  # All that the CPU backend can do.
}
with_prefix_caching = pytest.mark.parametrize(
    "restarted", [family for family in FLAGS if family != "mamba2"], indirect=True, scope="module"
)


@dataclass
class Restarted:
    family: str
    server: ForkedVllm
    memory: object
    first_turn: Answer

    @property
    def right_gap(self):
        return RIGHT_GAP if self.family == "gdn" else 0.01  # float32 hardly rounds.

    @property
    def shared_tokens(self):
        """A length that the engine can resume at, and past which a window has begun to slide."""
        return {"gdn": self.server.block_tokens, "window": 768}.get(self.family, 256)

    def assert_right_only_with_the_stored_bytes(self, answer, *lead_in):
        """The control runs the prompts `lead_in`, then `answer`'s, on a pool of zeros."""
        cold = self.server.cold(answer.prompt)
        assert answer.gap(cold) < self.right_gap
        self.server.forget()
        with zeroed(self.memory):
            *_, control = map(self.server.complete, [*lead_in, answer.prompt])
            self.server.forget()
        assert control.gap(cold) > RIGHT_GAP


@pytest.fixture(scope="module", params=FLAGS)
def restarted(request, model_of):
    family = request.param
    model, size = (SMOLLM2, "768MiB") if family == "smollm2" else (model_of(family), "192MiB")
    with PoolProcess(size=size) as pool:
        command = [model, *FLAGS[family], *connector_flags(pool)]
        with ForkedVllm(*command, max_tokens=4096) as server:
            first_turn = server.complete(tokens(3000, "first turn"), 20)
            server.forget()
        with ForkedVllm(*command, max_tokens=4096) as server:
            yield Restarted(family, server, memory_of(pool), first_turn)


def test_the_next_turn_reuses_every_computed_token(restarted):
    answer = restarted.server.complete(next_turn(restarted.first_turn))
    assert answer.reused == 3019
    restarted.assert_right_only_with_the_stored_bytes(answer)


@with_prefix_caching
def test_a_shared_system_prompt_hits_from_its_third_use(restarted):
    server, shared = restarted.server, restarted.shared_tokens
    system = tokens(shared * 5 // 4, "system")
    for use in range(3):
        server.forget()
        answer = server.complete(system + tokens(shared * 4 // 5, use))
    assert answer.reused == len(system) // 256 * 256  # Its last whole chunk, whatever the block.
    restarted.assert_right_only_with_the_stored_bytes(answer)


@with_prefix_caching
def test_a_hit_in_the_engines_own_cache_after_a_load_is_right(restarted):
    server, shared = restarted.server, restarted.shared_tokens
    first = server.complete(tokens(shared + 70, "loaded"), 1)
    server.forget()
    second = server.complete(next_turn(first, shared))
    assert second.reused == shared + 70

    own_hits = server.metric("vllm:prefix_cache_hits_total")
    follow_up = server.complete(second.prompt[: 2 * shared + 10] + tokens(9, "follow-up"))
    assert follow_up.reused == 2 * shared
    assert server.metric("vllm:prefix_cache_hits_total") - own_hits == 2 * shared
    # This one leaves inside the loaded part, so it needs the first rows of a window's block.
    early = server.complete(first.prompt[: shared + 10] + tokens(9, "early"))
    assert early.gap(server.cold(early.prompt)) < restarted.right_gap
    restarted.assert_right_only_with_the_stored_bytes(follow_up, second.prompt)


@pytest.mark.parametrize("damaged", ["chunks", "resume point"])
def test_a_zeroed_chunk_or_state_alone_fails_the_check(restarted, damaged):
    server, prompt, answers = restarted.server, tokens(256, damaged), []

    def store(output_tokens):
        answers.append(server.complete(prompt, output_tokens))
        server.forget()

    written = {
        "chunks": written_by(lambda: store(1), restarted.memory),
        "resume point": written_by(lambda: store(8), restarted.memory),
    }
    cold = server.cold(next_turn(answers[-1]))
    with zeroed(restarted.memory, written[damaged]):
        control = server.complete(cold.prompt)
        server.forget()
    assert control.reused == 256 + 7
    assert control.gap(cold) > restarted.right_gap
