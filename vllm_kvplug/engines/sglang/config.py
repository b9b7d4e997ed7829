"""The models, flags and requests for which a prefill cannot start in the middle of a prompt."""

from typing import Any

from sglang.srt.configs.model_config import is_deepseek_dsa, uses_compressed_kv_attention
from sglang.srt.runtime_context import get_exec

from vllm_kvplug.engines.sglang.interfaces import Req
from vllm_kvplug.errors import ConfigError

_DECODER_SUFFIXES = ("ForCausalLM", "ForConditionalGeneration")
_LAST_TOKEN_POOLERS = (
    "Gemma2ForSequenceClassification",
    "InternLM2ForRewardModel",
    "LlamaEmbeddingModel",
    "LlamaForClassification",
    "LlamaForSequenceClassification",
    "LlamaForSequenceClassificationWithNormal_Weights",
    "MistralModel",
    "NanbeigeForSequenceClassification",
    "Qwen2ForRewardModel",
    "Qwen2ForSequenceClassification",
    "Qwen3ForRewardModel",
    "Qwen3ForSequenceClassification",
    "Qwen3Model",
)


def refuse_unsupported(model_config: Any, params: Any) -> None:
    """SGLang would attach a linker to each of these, and a hit would give a wrong result."""
    text, architectures = model_config.hf_text_config, model_config.hf_config.architectures
    # "vision" is bidirectional only within an image, which a page's hash covers whole.
    bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    refusals = {
        f"the pooling model {', '.join(architectures)}, which is not known to be causal and to "
        "read only its last token": not (model_config.is_generation or _pools_last(model_config)),
        "a model whose tokens attend to later ones": (
            bidirectional or getattr(text, "is_causal", True) is False
        ),
        "an encoder-decoder model, whose encoder tokens cannot be reused in part": (
            model_config.is_encoder_decoder
        ),
        "a diffusion model": get_exec().dllm.dllm_algorithm is not None,
        "--enable-return-routed-experts, since loaded tokens have no experts to return": (
            get_exec().features.enable_return_routed_experts
        ),
        "--enable-return-indexer-topk, since loaded tokens have no top-k to return": (
            get_exec().features.enable_return_indexer_topk and is_sparse(model_config)
        ),
        "a model for which SGLang turns its radix cache off": params.disable,
    }
    for what, applies in refusals.items():
        if applies:
            raise ConfigError(f"kvplug does not support {what}")


def is_sparse(model_config: Any) -> bool:
    """Whether an indexer picks the tokens to attend to, as in DeepSeek-V3.2 and V4."""
    config = model_config.hf_config
    return bool(is_deepseek_dsa(config) or uses_compressed_kv_attention(config))


def _pools_last(model_config: Any) -> bool:
    """SGLang chooses a pooler in each model's code, so only the architecture tells which."""
    config = model_config.hf_config
    return str(getattr(config, "pooling_type", "LAST")).upper() == "LAST" and all(
        name in _LAST_TOKEN_POOLERS or name.endswith(_DECODER_SUFFIXES)
        for name in config.architectures
    )


def reads_prompt_positions(request: Req) -> bool:
    """Whether its answer comes from hidden states that only a prefill of the whole prompt has."""
    return request.token_indices_to_pool is not None or request.return_hidden_states is True
