"""Where a prefill cannot start in the middle, the pool gives no hit, or start-up stops."""

import pytest
import torch
from sglang.srt.managers.embed_types import PositionalEmbeds

from tests.support.sglang_rig import Rank
from tests.support.vllm_server import tokens
from vllm_kvplug import ConfigError

pytestmark = pytest.mark.sglang

PROMPT = tokens(600, seed=1)
HIT = 592
READOUTS = [{"token_indices_to_pool": [5, 599]}, {"return_hidden_states": True}]


def model(architecture, **fields):
    return {"architectures": [architecture], **fields}


@pytest.mark.parametrize(
    ("checkpoint", "flags", "named"),
    [
        (model("BertModel"), [], "pooling model BertModel"),
        (model("XLMRobertaForSequenceClassification"), [], "pooling model XLMRoberta"),
        (model("Qwen3ForTokenClassification"), ["--is-embedding"], "pooling model Qwen3"),
        (model("EmbeddingNemotron3Model"), [], "pooling model EmbeddingNemotron3Model"),
        ({"pooling_type": "cls"}, ["--is-embedding"], "pooling model"),
        ({"is_causal": False}, [], "attend to later ones"),
        (model("MllamaForConditionalGeneration"), [], "encoder-decoder"),
        (model("SDARForCausalLM"), ["--dllm-algorithm", "LowConfidence"], "diffusion"),
        (model("HrmTextForCausalLM"), [], "radix cache off"),
        ({}, ["--enable-return-routed-experts"], "routed-experts"),
    ],
    ids=str,
)
def test_start_up_stops_and_names_the_cause(pool, checkpoint, flags, named):
    with pytest.raises(ConfigError, match=named):
        Rank(pool, "dense", *flags, checkpoint=checkpoint)


@pytest.mark.parametrize("flag", ["--disable-radix-cache", "--enable-deterministic-inference"])
def test_sglang_itself_refuses_a_linker_where_flags_turn_its_cache_off(pool, flag):
    with pytest.raises(ValueError, match="radix caching enabled"):
        Rank(pool, "dense", "--attention-backend", "flashinfer", flag)


@pytest.mark.parametrize(
    ("checkpoint", "flags"),
    [
        ({}, ["--is-embedding"]),
        (model("Qwen2ForRewardModel"), []),
        ({"use_bidirectional_attention": "vision"}, []),
    ],
    ids=str,
)
def test_causal_models_that_read_the_last_token_hit(pool, checkpoint, flags):
    for reused in (0, HIT):
        with Rank(pool, "dense", *flags, checkpoint=checkpoint) as rank:
            assert rank.serve(PROMPT) == reused


@pytest.mark.parametrize(
    ("fields", "reused"),
    [
        *((fields, 0) for fields in READOUTS),
        ({"positional_embed_overrides": PositionalEmbeds(torch.zeros(1, 8), [5])}, 0),
        ({"return_hidden_states": "last"}, HIT),
    ],
)
def test_a_request_that_reads_or_replaces_prompt_positions_loads_nothing(pool, fields, reused):
    with Rank(pool, "dense") as rank:
        rank.serve(PROMPT)
        rank.evict_everything()
        assert rank.serve(PROMPT, **fields) == reused


@pytest.mark.parametrize("fields", READOUTS, ids=str)
def test_the_prefill_of_a_request_that_reads_prompt_positions_is_not_cut(pool, fields):
    with Rank(pool, "small-gdn") as rank:
        rank.serve(PROMPT, custom_params={"kvplug_checkpoints": [320]}, **fields)
        assert rank.prefill_steps == 1


@pytest.mark.parametrize(("first_token", "reused"), [(0, 0), (300, 256)])
def test_a_hit_ends_before_the_prompts_log_probabilities_begin(pool, first_token, reused):
    with Rank(pool, "dense") as rank:
        rank.serve(PROMPT)
        rank.evict_everything()
        request = rank.request(PROMPT, return_logprob=True)
        request.logprob_start_len = first_token
        rank.cache.linker.prefetch(request)
        assert rank.finish(request) == reused
