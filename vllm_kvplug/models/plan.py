"""A deployment's geometry, sizes and engine command, computed without starting an engine."""

import json
import shlex
from dataclasses import dataclass
from typing import Self

from vllm_kvplug.config.settings import vllm_transfer_config
from vllm_kvplug.models import rows, verdicts
from vllm_kvplug.models.catalog import geometry_file, resolve
from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.models.shape import Model
from vllm_kvplug.models.sizing import SizedCache, size_caches, split_into_groups
from vllm_kvplug.projection.geometry import DEFAULT_CHUNK_TOKENS, Geometry
from vllm_kvplug.projection.kinds import Group


@dataclass(frozen=True, slots=True)
class DeploymentPlan:
    model: Model
    flags: EngineFlags
    caches: tuple[SizedCache, ...]
    geometry: Geometry

    @classmethod
    def of(cls, name: str, flags: EngineFlags, chunk_tokens: int | None = None) -> Self:
        """For the model that a user named. Raises what the connector would raise at start-up."""
        model = resolve(name)
        if chunk_tokens is None and geometry_file(name):
            chunk_tokens = model.chunk_tokens  # A user's chunk size is never rounded.
        caches = size_caches(model, flags)
        groups = (cache.group for cache, _ in split_into_groups(caches))
        geometry = Geometry.of(groups, chunk_tokens, model.chunk_tokens or DEFAULT_CHUNK_TOKENS)
        return cls(model, flags, tuple(caches), geometry)

    @property
    def tokens_per_block(self) -> int:
        """The tokens in one attention block, across all DCP ranks."""
        return self.caches[0].group.tokens_per_block

    @property
    def kv_dtype(self) -> str:
        return rows.kv_dtype(self.model, self.flags)

    @property
    def engines(self) -> dict[str, verdicts.Verdict]:
        return {
            "vLLM": verdicts.on_vllm(self.geometry.groups),
            "SGLang": verdicts.on_sglang(self.model, self.flags, self.kv_dtype),
        }

    def rank_bytes(self, *kinds: type[Group]) -> int:
        """The size of a chunk, full windows or a state, by `kinds`, on the rank that holds most."""
        spans = [
            (cache, range(getattr(cache.group, "window_tokens", self.geometry.chunk_tokens)))
            for cache in self.caches
            if isinstance(cache.group, kinds)
        ]
        return max(
            sum(cache.rank_bytes(tokens, stage) for cache, tokens in spans)
            for stage in range(self.flags.pp)
        )

    def conversation_bytes(self, tokens: int) -> int:
        """The bytes that all ranks store to resume after `tokens`: chunks and one resume point."""
        return sum(
            cache.stored_bytes(
                range(tokens)
                if cache.group.in_chunks
                else self.geometry.point_span(cache.group, tokens)
            )
            for cache in self.caches
        )

    def vllm_command(self, settings: dict[str, object]) -> list[str]:
        """The command in lines, quoted for a shell. `settings` are the connector's."""
        flags = self.flags
        dtype, state_dtype = flags.kv_cache_dtype, flags.mamba_ssm_cache_dtype
        options: dict[str, object] = {
            "tensor-parallel-size": flags.tp > 1 and flags.tp,
            "decode-context-parallel-size": flags.dcp > 1 and flags.dcp,
            "pipeline-parallel-size": flags.pp > 1 and flags.pp,
            "kv-cache-dtype": dtype != "auto" and dtype,
            "mamba-ssm-cache-dtype": self.model.state and state_dtype != "auto" and state_dtype,
            "block-size": flags.block_size or self.model.block_size,
        }
        if tokens := flags.speculative_tokens:
            options["speculative-config"] = _json(
                {"method": "mtp", "num_speculative_tokens": tokens}
            )
        options["enable-prefix-caching"] = self.model.state is not None
        options["kv-transfer-config"] = _json(vllm_transfer_config(settings))
        served = self.model.repositories[0] if self.model.repositories else "MODEL"
        return [
            f"vllm serve {shlex.quote(served)}",
            *(
                f"--{name}" if value is True else f"--{name} {shlex.quote(str(value))}"
                for name, value in options.items()
                if value
            ),
        ]


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
