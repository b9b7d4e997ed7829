"""From what each rank knows of its tiles to the deployment's advert."""

import json
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import msgspec

from vllm_kvplug.connector.identity import without_paths
from vllm_kvplug.connector.weights import loaded_after
from vllm_kvplug.errors import GeometryError
from vllm_kvplug.prefix.entries import MAX_TILING_BYTES, Advert
from vllm_kvplug.prefix.keys import Key, derive_key
from vllm_kvplug.prefix.provenance import Provenance
from vllm_kvplug.prefix.shards import Schema, Shard
from vllm_kvplug.prefix.tiling import Keying, Tiling
from vllm_kvplug.projection.tiles import Band
from vllm_kvplug.transfer.copier import Pages, TiledPages

logger = logging.getLogger(__name__)

_CONFIG_FILES = ("config.json", "hf_quant_config.json", "params.json")


@dataclass(frozen=True, slots=True)
class RankTiles:
    weights: Key
    provenance: Provenance
    bands: Mapping[str, tuple[Band, ...]]
    """By shard label."""

    @classmethod
    def of(
        cls,
        weights: Key,
        provenance: Provenance,
        shards: Sequence[tuple[Shard, Pages]],
        tiled: Sequence[TiledPages],
    ) -> Self:
        """It also compiles the conversion, so that no request waits for a compiler."""
        try:
            import_module("vllm_kvplug.transfer.move_kernel")
        except ImportError as error:
            raise GeometryError(f"converting needs numba: {error}") from None
        pairs = zip(shards, tiled, strict=True)
        return cls(weights, provenance, {shard.label: its.bands for (shard, _), its in pairs})


def reason_for(error: Exception) -> str:
    """Why a rank has no tiles. An engine serves without them, so no error stops its start-up."""
    if not isinstance(error, GeometryError):
        logger.warning("kvplug could not describe this rank's cache", exc_info=error)
    return str(error) or repr(error)


def advertise(
    schema: Schema,
    namespace: Key,
    model_name: str,
    ranks: Collection[RankTiles | str],
    keying: Keying,
) -> tuple[Key, Advert] | None:
    """The key of the model's directory, and our advert. A rank with no tiles gives the reason."""
    try:
        if reason := next((rank for rank in ranks if isinstance(rank, str)), None):
            raise GeometryError(reason)
        first, *others = tiled = [rank for rank in ranks if isinstance(rank, RankTiles)]
        bands = {label: its for rank in tiled for label, its in rank.bands.items()}
        same_model = all(
            (r.weights, r.provenance) == (first.weights, first.provenance) for r in others
        )
        if not same_model or any(bands | dict(rank.bands) != bands for rank in tiled):
            raise GeometryError("its ranks describe the model differently")
        tiling = Tiling.of(schema, bands, first.provenance, keying)
        tiling.caches()
        if len(encoded := msgspec.msgpack.encode(tiling)) > MAX_TILING_BYTES:
            raise GeometryError("it has too many tiles")
    except GeometryError as reason:
        logger.info("kvplug shares this cache only with identical deployments: %s", reason)
        return None
    advert = Advert(namespace, schema.scope(model_name), encoded)
    return derive_key("directory", first.weights.hex()), advert


def read_config_files(folder: Path | None) -> dict[str, Any]:
    """The model's own, by name. An engine's config object differs between engines and versions."""
    if folder is None or not (folder / "config.json").is_file():
        raise GeometryError("the model has no config.json")
    paths = [path for name in _CONFIG_FILES if (path := folder / name).exists()]
    try:
        files = {path.name: without_paths(json.loads(path.read_bytes())) for path in paths}
        if any(path.stat().st_ctime > loaded_after(folder) for path in paths):
            raise ValueError("it has changed since the engine started")
    except (OSError, ValueError) as error:
        raise GeometryError(f"the model's config cannot be read: {error}") from None
    return files


def model_facts(files: Mapping[str, Any], dtype: object, device: str) -> dict[str, str]:
    """The `facts` of a `Provenance`, which every engine must word alike."""
    return {
        "the model's config files": digest(files),
        "the model's dtype": str(dtype),
        "the kind of device": device,
    }


def digest(*facts: object) -> str:
    """Short, for a `Provenance`."""
    return derive_key(json.dumps(facts, default=str, sort_keys=True)).hex()[:32]
