"""Draft layers for `tiny_models`, each a copy of one of its target's layers."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny_models import wait_out_the_second


def build_eagle_draft(target):
    """For the dense model, in a folder inside the target's."""
    config, folder = json.loads((target / "config.json").read_text()), target / "draft"
    weights = _copy_layer(load_file(target / "model.safetensors"), 0, config["hidden_size"])
    del weights["layers.0.input_layernorm.weight"]
    weights["fc.bias"] = torch.zeros(config["hidden_size"])
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    config |= {"num_hidden_layers": 1, "architectures": ["LlamaForCausalLMEagle"]}
    (folder / "config.json").write_text(json.dumps(config))
    wait_out_the_second()
    return folder


def add_qwen_mtp_layer(target):
    """To the checkpoint of a Qwen hybrid, whose last layer has full attention."""
    config = json.loads((target / "config.json").read_text())
    weights = load_file(target / "model.safetensors")
    draft = _copy_layer(weights, config["num_hidden_layers"] - 1, config["hidden_size"])
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        draft[f"{norm}.weight"] = torch.zeros(config["hidden_size"])
    weights |= {f"mtp.{name}": weight for name, weight in draft.items()}
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
    wait_out_the_second()


def _copy_layer(weights, index, hidden_size):
    mark = f".layers.{index}."
    layer = {f"layers.0.{n.split(mark)[1]}": w.clone() for n, w in weights.items() if mark in n}
    return layer | {"fc.weight": torch.eye(hidden_size).repeat(1, 2)}
