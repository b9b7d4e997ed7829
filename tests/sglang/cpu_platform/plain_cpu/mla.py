"""The `torch_native` backend always reads K and V from the pool, so keep MLA in latent form."""

from sglang.srt.models.deepseek_common.attention_backend_handler import (
    AttentionBackendRegistry,
    AttnForwardMethod,
)


def apply():
    AttentionBackendRegistry.register("torch_native", lambda attn, batch: AttnForwardMethod.MLA)
