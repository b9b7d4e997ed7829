"""What vLLM's own config code makes of a model's cache, with no model loaded.

Run it as a module, with `vllm serve` commands as its arguments. It prints a JSON list of sizes.
"""

import json
import shlex
import sys

from vllm import EngineArgs, ModelRegistry
from vllm.model_executor.models.granitemoehybrid import GraniteMoeHybridForCausalLM
from vllm.model_executor.models.qwen3_next import Qwen3NextForCausalLM
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.kv_cache_interface import MambaSpec

MODELS = {cls.__name__: cls for cls in (GraniteMoeHybridForCausalLM, Qwen3NextForCausalLM)}
PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser())


def sizes(command):
    _, _, folder, *flags = shlex.split(command)
    parsed = PARSER.parse_args(
        ["--model", folder, "--skip-tokenizer-init", "--enforce-eager", *flags]
    )
    config = EngineArgs.from_cli_args(parsed).create_engine_config()
    current_platform._align_hybrid_block_size(config, CPUAttentionBackend)
    model = MODELS[config.model_config.architecture]
    state = MambaSpec(
        shapes=model.get_mamba_state_shape_from_config(config),
        dtypes=model.get_mamba_state_dtype_from_config(config),
        block_size=-1,
    )
    cache = config.cache_config
    page_bytes = cache.mamba_page_size_padded or state.page_size_bytes
    return {
        "tokens_per_block": cache.block_size,
        "layer_token_bytes": page_bytes / cache.block_size,
        "layer_state_bytes": state.page_size_bytes,
    }


if __name__ == "__main__":
    for name, cls in MODELS.items():
        ModelRegistry.register_model(name, cls)  # Or vLLM inspects each in a process of its own.
    print(json.dumps([sizes(command) for command in sys.argv[1:]]))
