"""A quick fingerprint of a checkpoint's contents, the same on every host and at every path."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from blake3 import blake3
from huggingface_hub import try_to_load_from_cache

from vllm_kvplug.prefix.keys import Key, derive_key

FORMATS_READ_FROM_THE_CHECKPOINT = (
    "auto",
    "bitsandbytes",
    "fastsafetensors",
    "gguf",
    "hf",
    "instanttensor",
    "mistral",
    "pt",
    "runai_streamer",
    "safetensors",
    "sharded_state",
)
"""The load formats under which an engine's weights are the files in its model folder."""
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
PIECE_BYTES = 4096
MAX_HEADER_BYTES = 256 << 20
MAX_WHOLE_BYTES = 8 << 30
_TRAINED_BY_ROW = re.compile(r"(embed_tokens|embeddings?|wte)\.weight$")
"""A fine-tune may change only the rows of a few special tokens, which a sample would miss."""


def local_folder(
    name: str, known_file: str, revision: str | None = None, cache: str | None = None
) -> Path | None:
    """A local path, or the Hugging Face cache's folder of a repository that has `known_file`."""
    if os.path.exists(name):
        return Path(name)
    try:
        found = try_to_load_from_cache(name, known_file, cache_dir=cache, revision=revision)
    except ValueError:
        return None
    return Path(found).parent if isinstance(found, str) else None


def weights_key(folder: Path | None, *sample_bytes: int) -> Key | None:
    """The fingerprint of what this process has loaded from `folder`; None if that is unknown."""
    return None if folder is None else fingerprint(folder, loaded_after(folder), *sample_bytes)


def loaded_after(folder: Path) -> float:
    """A file in `folder` that changed after this time may not be what the engine read."""
    # A hub snapshot is immutable, though this very engine may have just downloaded it.
    immutable = folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", folder.name)
    return float("inf") if immutable else float(psutil.Process().create_time())


def weight_files(checkpoint: Path) -> list[Path]:
    """The weights in a folder, with those its index names; or the one file given."""
    if checkpoint.is_file():
        return [checkpoint]
    files = {path for path in checkpoint.iterdir() if path.suffix in WEIGHT_SUFFIXES}
    for index in checkpoint.glob("*.index.json"):
        names = set(json.loads(index.read_bytes()).get("weight_map", {}).values())
        files.update(path for name in names if (path := checkpoint / name).exists())
    return sorted(files)


def fingerprint(checkpoint: Path, loaded_after: float, sample_bytes: int = 256 << 20) -> Key | None:
    """Hash about `sample_bytes`, spread over every tensor, and token embeddings whole.

    None if the files may not be what the engine loaded: there are none, they cannot be
    read, or one changed after the time `loaded_after`.
    """
    try:
        files = weight_files(checkpoint)
        if not files:
            return None
        pieces = sample_bytes // PIECE_BYTES // len(files)
        with ThreadPoolExecutor(8) as threads:
            digests = list(threads.map(lambda path: _sample(path, pieces), files))
        if any(path.stat().st_ctime > loaded_after for path in files):
            return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return derive_key("weights", digests)


def _sample(path: Path, pieces: int) -> str:
    hasher = blake3()
    with path.open("rb", buffering=0) as file:
        size_bytes = os.fstat(file.fileno()).st_size
        tensors = {"": range(size_bytes)}
        if path.suffix == ".safetensors":
            header_bytes = int.from_bytes(file.read(8), "little")
            header = file.read(min(header_bytes, MAX_HEADER_BYTES))
            hasher.update(header)
            tensors = _tensors(header, first_byte=8 + header_bytes)
        hasher.update(size_bytes.to_bytes(8, "little"))
        for name, tensor in tensors.items():
            whole = _TRAINED_BY_ROW.search(name) and len(tensor) <= MAX_WHOLE_BYTES
            for piece in _cut(tensor) if whole else _spread(tensor, max(pieces // len(tensors), 1)):
                hasher.update(os.pread(file.fileno(), len(piece), piece.start))
    return hasher.hexdigest()


def _tensors(header: bytes, first_byte: int) -> dict[str, range]:
    entries = json.loads(header)
    entries.pop("__metadata__", None)
    offsets = sorted((*entry["data_offsets"], name) for name, entry in entries.items())
    return {name: range(first_byte + start, first_byte + stop) for start, stop, name in offsets}


def _cut(tensor: range, piece_bytes: int = 1 << 20) -> list[range]:
    return [tensor[start : start + piece_bytes] for start in range(0, len(tensor), piece_bytes)]


def _spread(tensor: range, pieces: int) -> list[range]:
    if len(tensor) <= pieces * PIECE_BYTES:
        return [tensor]
    return [
        range(start, start + PIECE_BYTES) for start in tensor[:: len(tensor) // pieces][:pieces]
    ]
