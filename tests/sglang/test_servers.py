"""Real SGLang servers. Each class starts one, fills a pool, kills it and starts another.

Every answer is held against a cold run: the first server's, or one under a fresh salt.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.commands import manage
from tests.support.controls import memory_of, zeroed
from tests.support.conversations import drained
from tests.support.forked_sglang import ForkedSglang
from tests.support.forked_vllm import ForkedVllm
from tests.support.pools import PoolProcess, wait_until
from tests.support.sglang_server import linker_flags
from tests.support.tiny_drafts import add_qwen_mtp_layer, build_eagle_draft
from tests.support.tiny_models import build_tiny_model
from tests.support.vllm_server import RIGHT_GAP, connector_flags, tokens

pytestmark = pytest.mark.sglang

CLIENTS = 4
SPECULATION = (
    *("--speculative-algorithm", "EAGLE", "--speculative-eagle-topk", 1),
    *("--speculative-num-steps", 1, "--speculative-num-draft-tokens", 2),
    *("--attention-backend", "triton", "--dtype", "float16"),
)


@dataclass
class Restarted:
    model: Path
    pool: PoolProcess
    server: ForkedSglang
    right_gap: float
    unused: list
    """Answers from before the restart, to prompts that this server has not seen."""

    def take(self, count=1):
        return [self.unused.pop() for _ in range(count)]

    def resend(self, cold):
        """How many tokens were reused for a right answer."""
        answer = self.server.complete(cold.prompt, max_tokens=2)
        assert answer.gap(cold) < self.right_gap
        return answer.reused


class Restart:
    """What holds for every server."""

    family = None
    flags = ()
    overlap = False
    """Whether to run SGLang's overlap scheduler, which is its default on a GPU."""
    settings = {}  # noqa: RUF012
    prompt_tokens, resend_tokens, turn_tokens = 700, 688, 704
    """A prompt, and how much is reused by the same prompt and by the turn after its reply."""
    stored_prompts, reply_tokens = 2, 2
    right_gap = 0.2

    @classmethod
    def pool_flags(cls, folder):
        return ()

    @classmethod
    def add_draft(cls, model):
        """Returns the flags that use it."""
        return ()

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, tmp_path_factory):
        model = build_tiny_model(cls.family, tmp_path_factory.mktemp("model"))
        flags = *cls.flags, *cls.add_draft(model)
        with PoolProcess(*cls.pool_flags(tmp_path_factory.mktemp("tier")), size="128MiB") as pool:
            arguments = cls.family, model, *flags, *linker_flags(pool, **cls.settings)
            with ForkedSglang(*arguments, overlap=cls.overlap) as server:
                answers = [
                    server.complete(tokens(cls.prompt_tokens, seed), cls.reply_tokens)
                    for seed in range(cls.stored_prompts)
                ]
                assert not any(answer.reused for answer in answers)
                server.finish_stores()
            with ForkedSglang(*arguments, overlap=cls.overlap) as server:
                yield Restarted(model, pool, server, cls.right_gap, answers)

    def test_a_prompt_hits_after_a_restart(self, run):
        assert run.resend(*run.take()) == self.resend_tokens

    def test_zeroed_bytes_give_a_wrong_answer(self, run):
        (cold,) = run.take()
        with zeroed(memory_of(run.pool)):
            answer = run.server.complete(cold.prompt, max_tokens=2)
        assert answer.reused == self.resend_tokens
        assert answer.gap(cold) > 2 * self.right_gap


class Family(Restart):
    """What holds for every kind of model."""

    stored_prompts, reply_tokens = 5, 6

    def test_the_next_turn_reuses_the_reply(self, run):
        prompt = run.take()[0].transcript + tokens(10, seed=100)
        assert run.resend(run.server.cold(prompt)) == self.turn_tokens

    def test_concurrent_hits_and_misses_are_right(self, run):
        first, second = run.take(2)
        new = run.server.cold(tokens(self.prompt_tokens, seed=101))
        with ThreadPoolExecutor(CLIENTS) as clients:
            reused = list(clients.map(run.resend, [first, new, second, first]))
        assert reused == [self.resend_tokens, 0, self.resend_tokens, self.resend_tokens]


class TestDense(Family):
    family = "dense"
    stored_prompts = 7

    @classmethod
    def pool_flags(cls, folder):
        return "--storage", f"lmcache+fs://{folder}"

    def test_a_restarted_pool_hits_from_the_disk_tier(self, run):
        wait_until(lambda: drained(run.pool.stats()))
        run.pool.restart()
        assert run.pool.stats().entries == 0
        assert run.resend(*run.take()) == self.resend_tokens
        (tier,) = run.pool.stats().tiers.values()
        assert tier["hits"] == 2 + 1  # The chunks, and the resume point.

    def test_a_tenant_is_cleared_from_memory_and_disk_and_another_pins(self, run):
        def ask(salt, **options):
            sampling = {"max_new_tokens": 2, "temperature": 0, "custom_params": options}
            return run.server.complete(tokens(300, 104), cache_salt=salt, sampling_params=sampling)

        cold, _ = ask("cleared"), ask("kept", kvplug_pin=600)
        run.server.forget()
        wait_until(lambda: drained(run.pool.stats()))
        with ThreadPoolExecutor(1) as clients:
            kept = clients.submit(ask, "kept")
            (disk,) = manage(run.pool, "clear", "--salt", "cleared", "--yes")["tiers"]
        answers = ask("cleared"), kept.result()
        assert [answer.reused for answer in answers] == [0, 288]
        assert all(answer.gap(cold) < self.right_gap for answer in answers)
        assert disk["deleted_records"]
        assert manage(run.pool, "ls", "--salt", "kept")["contents"][0]["pinned_bytes"]

    def test_a_vllm_that_is_not_portable_shares_the_pool_but_no_cache(self, run):
        (sglangs,) = run.take()
        with ForkedVllm(run.model, *connector_flags(run.pool, portable=False)) as vllm:
            # The same weights and the same tokens, stored first by one and then by the other.
            vllms = [vllm.complete(p) for p in (sglangs.prompt, tokens(700, seed=102))]
            assert [answer.reused for answer in vllms] == [0, 0]
            vllm.forget()
            assert run.resend(run.server.cold(vllms[1].prompt)) == 0

            with ThreadPoolExecutor(2) as clients:
                warm = clients.submit(vllm.complete, sglangs.prompt)
                assert clients.submit(run.resend, sglangs).result() == self.resend_tokens
            assert warm.result().reused >= 512
            assert warm.result().gap(vllms[0]) < RIGHT_GAP


class TestDenseOnTwoRanks(Family):
    family = "dense"
    flags = ("--tp-size", 2)
    stored_prompts = 5 + 2 * CLIENTS

    def test_a_pool_killed_mid_run_costs_only_hits(self, run):
        """Last in its class, since it empties the pool."""
        colds = run.take(2 * CLIENTS)

        def resend(cold):
            # Its turn comes when one request has ended, and others are in flight.
            if cold is colds[CLIENTS]:
                run.pool.kill()
            return run.resend(cold)

        with ThreadPoolExecutor(CLIENTS) as clients:
            reused = list(clients.map(resend, colds))
        assert self.resend_tokens in reused[:CLIENTS]
        assert reused[CLIENTS] == 0

        run.pool.start()
        cold = run.server.cold(tokens(self.prompt_tokens, seed=103))
        wait_until(lambda: run.server.forget() or run.resend(cold) == self.resend_tokens)
        assert run.pool.stats().counters.hit_tokens == self.resend_tokens


class TestWindow(Family):
    family = "window"
    overlap = True


class TestMla(Family):
    family = "mla"


class TestMlaWithDpAttention(Family):
    """Each DP rank has a radix tree and a linker of its own."""

    family = "mla"
    flags = ("--tp-size", 2, "--attn-dp-size", 2)
    overlap = True

    def test_a_rank_hits_what_the_other_stored(self, run):
        entries = run.pool.stats().entries
        cold = run.server.complete(tokens(self.prompt_tokens, seed=104), routed_dp_rank=0)
        assert cold.reused == 0
        wait_until(lambda: run.pool.stats().entries >= entries + 3)
        answer = run.server.complete(cold.prompt, max_tokens=2, routed_dp_rank=1)
        assert answer.reused >= 512
        assert answer.gap(cold) < self.right_gap


class TestGdn(Family):
    """Short prompts, since its kernels run in Triton's interpreter."""

    family = "small-gdn"
    overlap = True
    settings = {"chunk_tokens": 48, "min_resume_tokens": 64}  # noqa: RUF012
    prompt_tokens, resend_tokens, turn_tokens = 124, 64, 128
    right_gap = 0.05  # It runs in float16.


class TestEagle(Restart):
    """Short prompts, since its attention runs in Triton's interpreter."""

    family = "dense"
    settings = {"chunk_tokens": 32}  # noqa: RUF012
    prompt_tokens, resend_tokens = 60, 48
    right_gap = 0.05

    @classmethod
    def add_draft(cls, model):
        return *SPECULATION, "--speculative-draft-model-path", build_eagle_draft(model)


class TestGdnWithMtp(Restart):
    """SGLang turns its overlap scheduler off for speculation on a CPU."""

    family, settings, right_gap = TestGdn.family, TestGdn.settings, TestGdn.right_gap
    prompt_tokens, resend_tokens = 70, 64

    @classmethod
    def add_draft(cls, model):
        add_qwen_mtp_layer(model)
        return SPECULATION
