"""A deployment that is not running: its engine and flags, and the groups that it would have."""

import math
import re
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.models import rows, verdicts
from vllm_kvplug.models.catalog import geometry_file, resolve
from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.models.portability import SGLANG, VERSIONS, VLLM
from vllm_kvplug.models.shape import Model
from vllm_kvplug.models.sizing import NEWER_BLOCK_TOKENS, size_caches
from vllm_kvplug.projection.geometry import DEFAULT_CHUNK_TOKENS, MAX_CHUNK_TOKENS, Geometry
from vllm_kvplug.projection.kinds import Group

_STATE_GRID_TOKENS = {"gdn": 64, "kda": 64, "mamba2": 256}
"""The chunks of SGLang's kernels, at whose ends it keeps states. Mamba2's config may set it."""


class Engine(NamedTuple):
    name: str
    version: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `NAME` or `NAME:VERSION`. The default version is the newest that is listed."""
        names = {name.lower(): name for name in VERSIONS}
        match = re.fullmatch(
            r"(\w+)(?::v?(\d{1,9}\.\d{1,9})(\.\d+)?([a-z.+][\w.+]*)?)?", text, re.ASCII
        )
        if not match or not (name := names.get(match[1].lower())):
            raise ConfigError(
                f"{text!r:.80} is not an engine; use {' or '.join(names)}, "
                f"with a version if you like, as in vllm:{VERSIONS[VLLM][0]}"
            )
        if not match[2]:
            return cls.parse(f"{name}:{VERSIONS[name][-1]}")
        return cls(name, match[2] + (match[3] or ".0") + (match[4] or ""))


@dataclass(frozen=True, slots=True)
class Deployed:
    model: Model
    engine: Engine
    flags: EngineFlags
    """On SGLang, its `block_size` is the page size."""
    groups: dict[str, Group]
    """By the model's table or extra cache. Empty if the geometry is unknown."""
    chunk_tokens: int | None

    @classmethod
    def of(
        cls,
        name: str,
        engine: Engine,
        flags: EngineFlags,
        page_tokens: int = 1,
        chunk_tokens: int | None = None,
    ) -> Self:
        """For the model that a user named. Raises what would stop its start-up."""
        if not 1 <= page_tokens <= MAX_CHUNK_TOKENS:
            raise ConfigError(
                f"page-size is {page_tokens}; it must be between 1 and {MAX_CHUNK_TOKENS:,}"
            )
        model, is_sglang = resolve(name), engine.name == SGLANG
        if is_sglang:
            flags = replace(flags, block_size=page_tokens)
        if model.unknown:
            flags.check_ranges()
            return cls(model, engine, flags, {}, chunk_tokens)
        if chunk_tokens is None and geometry_file(name):
            chunk_tokens = model.chunk_tokens
        if is_sglang:
            groups = _sglang_groups(model, flags, page_tokens)
        else:
            groups = _vllm_groups(model, flags, engine.version)
        preferred_tokens = model.chunk_tokens or DEFAULT_CHUNK_TOKENS
        geometry = Geometry.of(groups.values(), chunk_tokens, preferred_tokens)
        return cls(model, engine, flags, groups, geometry.chunk_tokens)

    def has_keys_of(self, other: "Deployed") -> bool:
        """Whether they differ in nothing that a root key covers, given one checkpoint."""
        ours, theirs = (
            (
                replace(each.flags, block_size=None, mamba_ssm_cache_dtype=each.state_dtype)
                if each.groups
                else each.flags,
                each.engine,
                each.groups,
                each.chunk_tokens,
            )
            for each in (self, other)
        )
        return ours == theirs

    @property
    def geometry(self) -> Geometry:
        return Geometry.of(self.groups.values(), self.chunk_tokens)

    @property
    def kv_dtype(self) -> str:
        if self.model.unknown:
            return self.flags.kv_cache_dtype
        return rows.kv_dtype(self.model, self.flags)

    @property
    def state_dtype(self) -> str:
        """Of the temporal state; empty if the model has none."""
        if (state := self.model.state) is None:
            return ""
        if self.flags.mamba_ssm_cache_dtype != "auto":
            return self.flags.mamba_ssm_cache_dtype
        if self.engine.name == VLLM:
            return state.dtype
        named = self.model.setting("mamba_ssm_dtype")
        return str(named) if named in ("bfloat16", "float16") else "float32"

    @property
    def step_tokens(self) -> int:
        """It leaves resume points, and resumes, at the multiples of this."""
        model, step_tokens = self.model, self.geometry.position_step_tokens
        if self.engine.name == VLLM or not model.state:
            return step_tokens
        grid = model.setting("mamba_chunk_size") or model.setting("chunk_size")
        is_given = model.state.family == "mamba2" and isinstance(grid, int) and grid > 0
        return math.lcm(step_tokens, grid if is_given else _STATE_GRID_TOKENS[model.state.family])


def _vllm_groups(model: Model, flags: EngineFlags, version: str) -> dict[str, Group]:
    has_default_block = flags.block_size is None and not model.block_size
    if has_default_block and tuple(map(int, version.split(".")[:2])) >= (0, 35):
        flags = replace(flags, block_size=NEWER_BLOCK_TOKENS)
    return {cache.name: cache.group for cache in size_caches(model, flags)}


def _sglang_groups(model: Model, flags: EngineFlags, page_tokens: int) -> dict[str, Group]:
    """DCP widens a page, and every cache lies on pages of one size."""
    caches = size_caches(model, flags)
    verdict = verdicts.on_sglang(model, flags, rows.kv_dtype(model, flags))
    if verdict.result is verdicts.Result.REFUSED:
        raise ConfigError(verdict.reason)
    return {
        cache.name: replace(
            cache.group,
            tokens_per_block=page_tokens * flags.dcp,
            opaque=not cache.group.is_recurrent,
            stores_blocks=False,
        )
        for cache in caches
    }
