"""Caches that move between a real vLLM and a real SGLang server.

Each class starts one of each, and holds what the reader answers against its own cold run. Together
they prove the list in `vllm_kvplug/models/portability.py`.
"""

import os
from functools import cache

import numpy as np
import pytest

from tests.support.across_engines import (
    OTHER,
    SGLANG,
    VLLM,
    WRITERS,
    as_published,
    as_vllm_names_it,
    both_engines,
    fresh_salt,
)
from tests.support.chat_models import add_chat_template
from tests.support.chat_scripts import message
from tests.support.controls import memory_of, written_by
from tests.support.tiny_models import build_tiny_model
from tests.support.vision_models import DENSE, MOE, VisionVllm, build_vision_model
from tests.support.vllm_server import tokens

pytestmark = pytest.mark.sglang
both_ways = pytest.mark.parametrize("writer", WRITERS)

RIGHT_GAP = 0.2
KV_HEADS, HEAD_DIM = 2, 64
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 4.0,
    "original_max_position_embeddings": 4096,
}


def swap_kv_heads(record, writer, layers):
    """vLLM's record is `[layer, head, ...]`, and SGLang's is `[..., head, dim]`."""
    shape = (layers, KV_HEADS, -1) if writer == VLLM else (-1, KV_HEADS, HEAD_DIM)
    heads = record.view(np.uint16).reshape(shape)
    heads[:] = heads[:, ::-1].copy()


class Pair:
    family = None
    changes = {}  # noqa: RUF012
    """To the config of the family's tiny model."""
    is_as_published = True
    vllm_flags = sglang_flags = ()
    settings = {}  # noqa: RUF012
    prompt_tokens = 420
    sglang_entries = 2
    """A chunk, and a resume point."""

    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls, tmp_path_factory):
        model = build_tiny_model(cls.family, tmp_path_factory.mktemp("model"), **cls.changes)
        add_chat_template(model)
        if cls.is_as_published:
            as_published(model)
        flags = cls.vllm_flags, cls.sglang_flags
        with both_engines(cls.family, model, *flags, **cls.settings) as engines:
            yield engines

    @pytest.fixture(scope="class")
    @classmethod
    def cold(cls, engines):
        """A reader's answer to the prompt that the other engine stores."""
        return cache(lambda reader: engines.cold(reader, cls.prompt(OTHER[reader])))

    @classmethod
    def prompt(cls, writer):
        return tokens(cls.prompt_tokens, seed=writer)

    def store(self, engines, writer, salt=None):
        assert engines.store(writer, self.prompt(writer), self.sglang_entries, salt).reused == 0

    def read(self, engines, writer, salt=None):
        return engines.ask(OTHER[writer], self.prompt(writer), salt)


class Moves(Pair):
    reused = {VLLM: 416, SGLANG: 416}  # noqa: RUF012
    """By writer. SGLang resumes and stores only whole pages."""

    @both_ways
    def test_the_other_engine_resumes_a_prompt(self, engines, cold, writer):
        self.store(engines, writer)
        answer = self.read(engines, writer)
        assert answer.reused == self.reused[writer]
        assert answer.gap(cold(OTHER[writer])) < RIGHT_GAP


class Controlled(Moves):
    layers_per_record = 2
    question_tokens = 130
    chat_reused = 160, 304, 464
    """By the second turn and those after it: the turn before, without its generation prompt."""

    def test_a_chat_alternates_between_the_engines(self, engines):
        history, turns = [message("system", 24, seed=0)], []
        for turn in range(4):
            turns.append([*history, message("user", self.question_tokens, turn)])
            history = [*turns[-1], message("assistant", 21, turn)]
        writers = zip((VLLM, SGLANG, VLLM), turns, strict=False)
        answers = [engines.store(writer, messages, entries=3) for writer, messages in writers]
        # SGLang still holds the second turn, and loads vLLM's rows after those.
        answers.append(engines.ask(SGLANG, turns[3]))
        assert [answer.reused for answer in answers] == [0, *self.chat_reused]
        # These rest on all that the earlier turns loaded. vLLM's cold run is by far the faster.
        assert answers[2].gap(engines.cold(VLLM, turns[2])) < RIGHT_GAP
        assert as_vllm_names_it(answers[3]).gap(engines.cold(VLLM, turns[3])) < RIGHT_GAP

    def check_that_damage_shows(self, engines, cold, writer, damage):
        """`damage` gets each new record's payload. Their headers lie between them, unwritten."""
        memory, salt = memory_of(engines.pool), fresh_salt()
        words = written_by(lambda: self.store(engines, writer, salt), memory)
        for run in np.split(words, np.flatnonzero(np.diff(words) > 32) + 1):
            damage(memory[run[0] : run[-1] + 1])
        answer = self.read(engines, writer, salt)
        assert answer.reused == self.reused[writer]
        assert answer.gap(cold(OTHER[writer])) > 2 * RIGHT_GAP

    def is_state(self, record, writer):
        return False

    @both_ways
    def test_swapped_kv_heads_give_a_wrong_answer(self, engines, cold, writer):
        def damage(record):
            if not self.is_state(record, writer):
                swap_kv_heads(record, writer, self.layers_per_record)

        self.check_that_damage_shows(engines, cold, writer, damage)


class TestLlama(Controlled):
    family = "llama"

    @both_ways
    def test_only_the_same_salt_hits(self, engines, cold, writer):
        prompt = tokens(self.prompt_tokens, seed=f"salted {writer}")
        engines.store(writer, prompt, self.sglang_entries, "ours")
        answers = [engines.ask(OTHER[writer], prompt, salt) for salt in (None, "theirs", "ours")]
        assert [answer.reused for answer in answers] == [0, 0, self.reused[writer]]
        assert answers[2].gap(answers[0]) < RIGHT_GAP


class TestLlamaWithPlainRope(Moves):
    family, is_as_published = "llama", False
    changes = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}  # noqa: RUF012


class TestQwen2(Moves):
    family = "qwen2"


class TestQwen3(Moves):
    family = "qwen3"


class TestQwen3WithYarn(Moves):
    family, changes = "qwen3", {"rope_parameters": YARN}


class TestGemma3(Controlled):
    family = "gemma3_text"
    reused = {VLLM: 416, SGLANG: 384}  # noqa: RUF012
    """vLLM needs its window from the start of a block, so SGLang leaves points on that grid."""
    chat_reused = 160, 256, 464


class TestGemma3WithPlainRope(Moves):
    family, is_as_published = "gemma3_text", False
    changes = {"rope_parameters": None}  # noqa: RUF012
    reused = TestGemma3.reused


class TestQwen3Next(Controlled):
    """Short prompts, since SGLang's kernels run in Triton's interpreter."""

    family = "qwen3_next"
    # vLLM's default depends on the processor. SGLang's is float32, so the state is converted.
    vllm_flags = "--mamba-ssm-cache-dtype", "bfloat16"
    settings = {"chunk_tokens": 48, "min_resume_tokens": 64}  # noqa: RUF012
    prompt_tokens = 66
    """So that the last token still reads the conv state."""
    reused = {VLLM: 64, SGLANG: 64}  # noqa: RUF012
    layers_per_record = 1
    question_tokens, chat_reused = 40, (64, 128, 192)

    CONV_SHAPE = {VLLM: (3, 512), SGLANG: (512, 3)}  # noqa: RUF012
    CONV_BYTES = 3 * 512 * 2
    SSM_SHAPE = 4, 64, 64
    SSM_ITEM = {VLLM: np.dtype(np.uint16), SGLANG: np.dtype(np.uint32)}  # noqa: RUF012

    def is_state(self, record, writer):
        ssm_bytes = np.prod(self.SSM_SHAPE) * self.SSM_ITEM[writer].itemsize
        return record.nbytes == self.CONV_BYTES + ssm_bytes

    @both_ways
    def test_a_transposed_ssm_state_gives_a_wrong_answer(self, engines, cold, writer):
        def damage(record):
            if self.is_state(record, writer):
                ssm = record.view(np.uint8)[self.CONV_BYTES :].view(self.SSM_ITEM[writer])
                ssm[:] = ssm.reshape(self.SSM_SHAPE).transpose(0, 2, 1).flatten()

        self.check_that_damage_shows(engines, cold, writer, damage)

    @both_ways
    def test_a_transposed_conv_state_gives_a_wrong_answer(self, engines, cold, writer):
        def damage(record):
            if self.is_state(record, writer):
                conv = record.view(np.uint8)[: self.CONV_BYTES].view(np.uint16)
                conv[:] = conv.reshape(self.CONV_SHAPE[writer]).T.flatten()

        self.check_that_damage_shows(engines, cold, writer, damage)


class TestQwen3NextOnTwoSglangRanks(Moves):
    """Each rank holds its share of the conv state's queries, keys and values."""

    family, sglang_flags = "qwen3_next", ("--tp-size", 2)
    vllm_flags = "--mamba-ssm-cache-dtype", "float32"
    settings, prompt_tokens = TestQwen3Next.settings, TestQwen3Next.prompt_tokens
    reused = TestQwen3Next.reused


class TestQwen35(TestQwen3Next):
    """Its text runs through M-RoPE, and its config asks both engines for a float32 state."""

    architecture = DENSE
    SSM_ITEM = dict.fromkeys(WRITERS, np.dtype(np.uint32))
    test_a_chat_alternates_between_the_engines = None  # Its counts are of words, not bytes.

    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls, tmp_path_factory):
        model = build_vision_model(cls.architecture, tmp_path_factory.mktemp("model"))
        with both_engines(cls.family, model, start_vllm=VisionVllm, **cls.settings) as engines:
            yield engines


@pytest.mark.skipif(not os.getenv("TEST_EVERY_MODEL"), reason="set TEST_EVERY_MODEL=1")
class TestQwen35Moe(TestQwen35):
    architecture = MOE


class StaysApart(Pair):
    """The engines compute different keys for these. Only its RoPE sets each apart."""

    def test_neither_engine_reads_the_other(self, engines):
        prompt, salts = self.prompt(VLLM), {writer: fresh_salt() for writer in WRITERS}
        stored = {w: engines.store(w, prompt, self.sglang_entries, salts[w]) for w in WRITERS}
        longer = prompt + tokens(1, seed=0)
        assert [engines.ask(OTHER[w], longer, salts[w]).reused for w in WRITERS] == [0, 0]
        assert engines.ask(VLLM, longer, salts[VLLM]).reused == len(prompt)
        assert as_vllm_names_it(stored[SGLANG]).gap(stored[VLLM]) > RIGHT_GAP


class TestDynamicRope(StaysApart):
    family = "qwen3"
    changes = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e6, "factor": 4.0}}  # noqa: RUF012


class TestYarnWithAnAttentionFactor(StaysApart):
    family, changes = "qwen3", {"rope_parameters": YARN | {"attention_factor": 1.5}}


class TestQwen3NextAsTransformers5SavesIt(StaysApart):
    """SGLang ignores its `rope_parameters`, and rotates with a base of 10,000."""

    family, is_as_published = "qwen3_next", False
    settings, prompt_tokens = TestQwen3Next.settings, TestQwen3Next.prompt_tokens
