"""The tiling that a deployment would announce, foreseen from its model and flags.

The adapters read theirs from a running engine. This one holds each cache whole, as on one rank,
which is as much as decides whether two deployments share.
"""

from collections.abc import Iterator
from dataclasses import replace

from vllm_kvplug.errors import GeometryError
from vllm_kvplug.models import portability
from vllm_kvplug.models.deployed import Deployed
from vllm_kvplug.models.portability import SGLANG
from vllm_kvplug.models.shape import TABLE_LETTERS, Attention, Model
from vllm_kvplug.prefix.provenance import Provenance
from vllm_kvplug.prefix.shards import Schema, Shard
from vllm_kvplug.prefix.tiling import Keying, Tiling
from vllm_kvplug.projection.tiles import (
    ITEM_BYTES,
    Band,
    Lanes,
    Stride,
    Tile,
    TpRank,
    conv_tiles,
    row_tile,
    temporal_tile,
)

NO_CONFIG = "plan needs the model's config.json to tell; give its folder or its Hugging Face id"


def foresee(deployed: Deployed) -> tuple[Tiling, Schema]:
    """Raises `GeometryError`, with the reason, if it would share only with identical ones."""
    if reason := portability.stays_in_deployment(deployed.model) or _has_no_tiles(deployed):
        raise GeometryError(reason)
    bands = {table: (_band(deployed, table),) for table in deployed.groups}
    groups = tuple(replace(group, dcp=1) for group in deployed.groups.values())
    shards = (
        Shard(table, index, groups[index], band.planes[0].row_bytes)
        for index, (table, (band,)) in enumerate(bands.items())
    )
    schema = Schema.of(replace(deployed.geometry, groups=groups), shards)
    page_tokens = schema.geometry.position_step_tokens if deployed.engine.name == SGLANG else 0
    keying = Keying(page_tokens, 0, deployed.step_tokens)
    return Tiling.of(schema, bands, _provenance(deployed), keying), schema


def counted_heads(deployed: Deployed) -> list[int]:
    """The KV heads of each kind of layer. Where the kinds differ in them, nothing tells which
    ranks repeat a head, so it counts once for each."""
    model = deployed.model
    least = deployed.flags.tp if _heads_differ(model) else 1
    return [max(table.kv_heads, least) for table in (model.attention, model.window) if table]


def _has_no_tiles(deployed: Deployed) -> str:
    model, flags = deployed.model, deployed.flags
    if _row_dtype(deployed) not in ITEM_BYTES:
        return f"a cache of {deployed.kv_dtype} is not converted"
    if deployed.engine.name != SGLANG:
        return ""
    if flags.speculative_tokens:
        return "SGLang's draft layers are not converted"
    if model.attention and flags.dcp > 1:
        return "SGLang's KV heads are not converted under DCP"
    if _heads_differ(model):
        return "SGLang's KV heads are not converted if layers differ in their number"
    return ""


def _provenance(deployed: Deployed) -> Provenance:
    model, (engine, version) = deployed.model, deployed.engine
    in_version = in_engine = NO_CONFIG
    if model.config:
        in_version = portability.stays_in_version(engine, version, model.config)
        in_engine = portability.stays_in_engine(model.config, deployed.kv_dtype) or in_version
    version_facts = {}
    if engine == SGLANG:
        in_version = "versions of SGLang have not been compared"
        version_facts["--kv-cache-dtype"] = _fp8_name(deployed.kv_dtype)
    return Provenance(
        engine,
        version,
        facts={},
        version_facts=version_facts,
        drafter=version if deployed.flags.speculative_tokens else "",
        default_state_dtype=model.state.dtype if model.state else "",
        stays_in_version=in_version,
        stays_in_engine=in_engine,
    )


def _band(deployed: Deployed, table: str) -> Band:
    model = deployed.model
    layers = (str(n) for n, letter in enumerate(model.pattern) if letter in TABLE_LETTERS[table])
    tiles = tuple(_tiles(deployed, table))
    row_bytes = sum(tile.size_bytes for tile in tiles)
    return Band(tuple(layers), (Lanes(1, row_bytes),), tiles)


def _tiles(deployed: Deployed, table: str) -> Iterator[Tile]:
    model, whole = deployed.model, TpRank(0, 1)
    described = getattr(model, table)
    if table == "state" and (state := portability.state_shape(model)):
        channels = sum(heads * dim for _, heads, dim in state.conv_parts)
        conv_dtype = "bfloat16" if deployed.engine.name == SGLANG else _model_dtype(model)
        if state.conv_kernel > 1:
            yield from conv_tiles(state, whole, conv_dtype, (channels, state.conv_kernel - 1), True)
        shape = state.heads, state.head_dim, state.state_dim
        yield temporal_tile(state, whole, deployed.state_dtype, shape)
        return
    if isinstance(described, Attention):
        heads = counted_heads(deployed)[-1 if table == "window" else 0]
        dims = {"key": described.head_dim, "value": described.value_dim or described.head_dim}
    else:
        heads, dims = 1, {"latent": described.dim}
    dtype = _row_dtype(deployed)
    for component, dim in dims.items():
        stride = Stride(0, dim * ITEM_BYTES[dtype])
        yield row_tile(component, dtype, (heads, dim), range(heads), stride)


def _heads_differ(model: Model) -> bool:
    return len({table.kv_heads for table in (model.attention, model.window) if table}) > 1


def _row_dtype(deployed: Deployed) -> str:
    dtype = deployed.kv_dtype
    return _model_dtype(deployed.model) if dtype == "auto" else _fp8_name(dtype)


def _fp8_name(dtype: str) -> str:
    return "fp8_e4m3" if dtype == "fp8" else dtype


def _model_dtype(model: Model) -> str:
    named = model.setting("dtype") or model.setting("torch_dtype")
    return "float16" if named == "float16" else "bfloat16"
