"""A tiny model with DeepSeek-V3's attention, and a vLLM server that can resume it on a CPU."""

from pathlib import Path

from tests.support.tiny_models import build_tiny_model
from tests.support.vllm_server import VllmServer

MLA_PLATFORM = Path(__file__).with_name("vllm_mla_platform")
LAYERS = 2
LATENT, ROPE = 512, 64
"""The elements of a row, as published. vLLM's CPU kernel takes no others."""
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


def build_mla_model(folder):
    return build_tiny_model(
        "mla",
        folder,
        num_hidden_layers=LAYERS,
        q_lora_rank=64,
        kv_lora_rank=LATENT,
        qk_rope_head_dim=ROPE,
        max_position_embeddings=163840,
        rope_parameters=_YARN,
    )


class MlaVllm(VllmServer):
    """Not forked, since vLLM chooses its platform on import."""

    def __init__(self, model, *flags):
        env = {"PYTHONPATH": str(MLA_PLATFORM), "OMP_NUM_THREADS": "1"}
        super().__init__(model, *flags, cache_bytes=16 << 20, max_tokens=2048, env=env)
