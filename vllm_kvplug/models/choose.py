"""The geometry that a running engine gets: its own groups, and the chunk size that applies."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.errors import ConfigError, GeometryError
from vllm_kvplug.models.catalog import bundled, match_bundled, read_model
from vllm_kvplug.models.derive import derive
from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.models.rows import PLAIN_VALUE_BYTES, kv_dtype
from vllm_kvplug.models.shape import Model
from vllm_kvplug.models.sizing import size_caches, state_block_sizes
from vllm_kvplug.projection.geometry import DEFAULT_CHUNK_TOKENS, Geometry
from vllm_kvplug.projection.kinds import FullAttention, Group, RecurrentState, SlidingWindow

logger = logging.getLogger(__name__)


def choose_geometry(
    groups: Sequence[Group],
    hf_config: Mapping[str, Any],
    settings: Settings,
    flags: EngineFlags | None,
) -> Geometry:
    """The chunk size is the setting's, the user's file's, the bundled config's or the default.

    The groups are always the engine's. With no `flags`, block sizes are not compared with the
    config's: that is for an engine that does not size its blocks as vLLM does.
    """
    served = derive(hf_config)

    if settings.geometry is not None:
        model = read_model(settings.geometry)
        differences = [*_compare_models(model, served), *_compare(model, served, groups, flags)]
        if differences:
            raise GeometryError(
                f"the geometry file {str(settings.geometry)!r} disagrees with the running engine:"
                + "".join(f"\n  {difference}" for difference in differences)
            )
        explicit = model.chunk_tokens if settings.chunk_tokens is None else settings.chunk_tokens
        return Geometry.of(groups, explicit)

    name = match_bundled(served)
    if name is None:
        return Geometry.of(groups, settings.chunk_tokens)
    model = bundled()[name]
    geometry = Geometry.of(
        groups, settings.chunk_tokens, model.chunk_tokens or DEFAULT_CHUNK_TOKENS
    )
    differences = list(_compare(model, served, groups, flags))
    if settings.chunk_tokens is None and model.chunk_tokens not in (None, geometry.chunk_tokens):
        differences.append(_differ("chunk_tokens", model.chunk_tokens, geometry.chunk_tokens))
    if differences:
        logger.warning(
            "The bundled config %s disagrees with the running engine, whose geometry is used: %s",
            name,
            "; ".join(differences),
        )
    return geometry


def _differ(what: str, configured: object, running: object) -> str:
    return f"{what}: {configured} in the config, {running} in the engine"


def _compare_models(model: Model, served: Model) -> Iterator[str]:
    if model.unknown or served.unknown or served.note or _is_approximable(served):
        return
    ours, theirs = _flatten(model), _flatten(served)
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            yield _differ(key, ours.get(key, "nothing"), theirs.get(key, "nothing"))


def _is_approximable(model: Model) -> bool:
    """Whether it has caches that a file may describe roughly, as full attention or windows."""
    narrow_values = model.attention and model.attention.value_dim
    return bool(model.extra or model.local or narrow_values or (model.is_sparse and model.state))


def _flatten(model: Model) -> dict[str, object]:
    flat: dict[str, object] = {}
    for name, value in msgspec.to_builtins(model.caches).items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": each for key, each in value.items() if each is not None}
        elif value is not None:
            flat[name] = value
    return flat


def _compare(
    model: Model, served: Model, groups: Sequence[Group], flags: EngineFlags | None
) -> Iterator[str]:
    if model.unknown or _is_approximable(model) or _is_approximable(served):
        return  # Each engine and backend groups and packs such caches in its own way.
    if not served.unknown:
        model = msgspec.structs.replace(model, kv_cache_dtype=served.kv_cache_dtype)
    tables: dict[type[Group], object] = {
        FullAttention: model.attention or model.mla,
        SlidingWindow: model.window,
        RecurrentState: model.state,
    }
    ours = [kind.kind for kind in tables if tables[kind]]
    theirs = [kind.kind for kind in tables if any(isinstance(group, kind) for group in groups)]
    # An engine may keep every token of a window's layers, and then calls them full attention.
    if ours != theirs and (model.state or theirs != [FullAttention.kind]):
        yield _differ("groups", " + ".join(ours), " + ".join(theirs))
    elif flags is not None:
        yield from _compare_blocks(model, groups, flags)


def _compare_blocks(model: Model, groups: Sequence[Group], flags: EngineFlags) -> Iterator[str]:
    """A hybrid's block follows from its config. Other blocks are the attention backend's choice."""
    blocks = [g.tokens_per_block // g.dcp for g in groups if g.in_chunks]
    if not blocks or not (model.state or model.block_size):
        return
    try:
        if model.state and kv_dtype(model, flags) not in PLAIN_VALUE_BYTES:
            return  # The backend decides how the scales are packed.
        expected = state_block_sizes(model, flags) or [
            size_caches(model, flags)[0].group.tokens_per_block // flags.dcp
        ]
    except GeometryError as error:
        yield str(error)
    except ConfigError:
        return  # No size is known for this KV dtype, so none can disagree.
    else:
        if not set(blocks).intersection(expected):
            difference = _differ("tokens in a block, before DCP", expected[0], blocks[0])
            reachable = blocks[0] > expected[0] or not model.state
            yield difference + reachable * f" (a geometry file can say block_size = {blocks[0]})"
