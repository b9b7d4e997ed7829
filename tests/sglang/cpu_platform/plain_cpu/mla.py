"""The `torch_native` backend always reads K and V from the pool, so keep MLA in latent form."""

from sglang.srt.distributed.parallel_state import GroupCoordinator
from sglang.srt.layers import dp_attention
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.models.deepseek_common.attention_backend_handler import (
    AttentionBackendRegistry,
    AttnForwardMethod,
)


def apply():
    AttentionBackendRegistry.register("torch_native", lambda attn, batch: AttnForwardMethod.MLA)
    _allow_dp_attention()


def _allow_dp_attention():
    """Take the paths that SGLang has for its own CPU platform."""
    dp_attention.memcpy_func = dp_attention.memcpy_cpu
    GroupCoordinator.all_gather_into_tensor = GroupCoordinator._all_gather_into_tensor
    GroupCoordinator.reduce_scatter_tensor = GroupCoordinator._reduce_scatter_tensor
    # Batches are padded with requests of this length.
    TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda self: 1
