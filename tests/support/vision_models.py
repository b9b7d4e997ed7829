"""Tiny Qwen3.5 checkpoints, with a vision tower as published, and a vLLM server that loads them."""

import json
import sys
from pathlib import Path

from tests.support.chat_models import KEEPS_REPLIES, WORDS
from tests.support.tiny_models import FAMILIES, SHAPE, VOCABULARY, save_tiny_model
from tests.support.vllm_server import VllmServer

_ROOT = Path(__file__).parents[2]
TORCHVISION = _ROOT / ".venv-torchvision"
WITH_VISION = DENSE, MOE = "Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"

_MEDIA_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
_HYBRID = SHAPE | FAMILIES["qwen3_next"][1]
_TEXT = _HYBRID | {
    "vocab_size": VOCABULARY + 64,
    "attn_output_gate": True,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": _HYBRID["rope_parameters"]
    | {"mrope_interleaved": True, "mrope_section": [3, 3, 2]},
}
_TOWER = {
    "deepstack_visual_indexes": [],
    "depth": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 1,
    "num_position_embeddings": 16,
    "out_hidden_size": _TEXT["hidden_size"],
}
_PATCHES = {
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "size": {"shortest_edge": 4096, "longest_edge": 16384},
    "processor_class": "Qwen3VLProcessor",
}
_PROCESSORS = {
    "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessorFast"},
    "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor"},
}


def build_vision_model(architecture, folder):
    import torch
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    # Transformers takes any tokenizer of this model type for a byte-level one.
    pieces = [*sorted(ByteLevel.alphabet()), *WORDS][:VOCABULARY]
    tokenizer = transformers.Qwen3_5Tokenizer(
        vocab={piece: id for id, piece in enumerate(pieces)}, merges=[], chat_template=KEEPS_REPLIES
    )
    tokenizer.add_tokens(list(_MEDIA_TOKENS.values()), special_tokens=True)
    tokenizer.save_pretrained(folder)
    for name, fields in _PROCESSORS.items():
        (folder / name).write_text(json.dumps(_PATCHES | fields))

    model_class, vocabulary = getattr(transformers, architecture), tokenizer.get_vocab()
    ids = {f"{name}_id": vocabulary[token] for name, token in _MEDIA_TOKENS.items()}
    unused = ("expert", "moe_") if architecture == DENSE else ()
    text = {name: value for name, value in _TEXT.items() if not any(u in name for u in unused)}
    torch.manual_seed(0)
    config = model_class.config_class(text_config=text, vision_config=_TOWER, **ids)
    return save_tiny_model("qwen3_next", model_class(config), folder)


class VisionVllm(VllmServer):
    """Not forked: Transformers looks for torchvision once, when it is imported."""

    def _start(self, command, env):
        main = [sys.executable, "-P", "-m", "tests.support.vllm_preloaded"]
        return super()._start([*main, *command[1:]], env | {"PYTHONPATH": f"{_ROOT}:{TORCHVISION}"})
