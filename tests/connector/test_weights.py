import json
import math
import random
import shutil

import pytest

from vllm_kvplug.connector.weights import fingerprint

SIZES = {"embed_tokens.weight": 1 << 20, "norm": 64, "head": 300_000}
SAMPLE_BYTES = 1 << 16


def save(folder, name="model.safetensors", **seeds):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for tensor, size in SIZES.items():
        header[tensor] = {"data_offsets": [len(data), len(data) + size]}
        data += random.Random(seeds.get(tensor, tensor)).randbytes(size)
    text = json.dumps(header).encode()
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(len(text).to_bytes(8, "little") + text + data)
    return folder


def key_of(folder):
    return fingerprint(folder, math.inf, SAMPLE_BYTES)


def test_a_copy_at_another_path_is_the_same_weights(tmp_path):
    copy = shutil.copytree(save(tmp_path / "one"), tmp_path / "other")
    (copy / "README.md").write_text("Not a weight.")
    assert key_of(copy) == key_of(tmp_path / "one") is not None


@pytest.mark.parametrize("tensor", SIZES)
def test_any_one_retrained_tensor_changes_the_key(tmp_path, tensor):
    before = key_of(save(tmp_path))
    assert key_of(save(tmp_path, **{tensor: "retrained"})) not in (before, None)


def test_one_retrained_token_changes_the_key(tmp_path):
    before, path = key_of(save(tmp_path)), tmp_path / "model.safetensors"
    data = bytearray(path.read_bytes())
    data[-(SIZES["head"] + SIZES["norm"] + 1)] ^= 1
    path.write_bytes(data)
    assert key_of(tmp_path) != before


def test_a_shard_that_only_the_index_names_is_covered(tmp_path):
    index = {"weight_map": {"head": "shards/2.safetensors"}}
    (save(tmp_path) / "model.safetensors.index.json").write_text(json.dumps(index))
    save(tmp_path / "shards", "2.safetensors")
    before = key_of(tmp_path)
    save(tmp_path / "shards", "2.safetensors", head="retrained")
    assert key_of(tmp_path) != before


def test_files_that_changed_after_the_engine_started_vouch_for_nothing(tmp_path):
    changed = (save(tmp_path) / "model.safetensors").stat().st_ctime
    assert fingerprint(tmp_path, changed + 1) is not None
    assert fingerprint(tmp_path, changed - 1) is None


@pytest.mark.parametrize("contents", [None, b"", b"\xff" * 40, b"\x02\0\0\0\0\0\0\0[]"])
def test_missing_or_unreadable_weights_have_no_key(tmp_path, contents):
    if contents is not None:
        (tmp_path / "model.safetensors").write_bytes(contents)
    assert key_of(tmp_path) is None
