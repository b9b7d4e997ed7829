import torch
from vllm.platforms.cpu import CpuPlatform

# As in `vllm_preloaded`, so that every processor takes the same path.
torch.cpu._is_amx_tile_supported = lambda: False


class MlaCpuPlatform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "mla_on_cpu.backend.TritonMLABackend"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        scheduler = vllm_config.scheduler_config
        step_tokens = scheduler.max_num_batched_tokens
        super().check_and_update_config(vllm_config)
        scheduler.max_num_batched_tokens = step_tokens
        scheduler.enable_chunked_prefill = vllm_config.cache_config.enable_prefix_caching = True
