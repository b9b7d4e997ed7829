"""A deployment on paper: its geometry, its sizes, and the command that starts it."""

import json
import shlex
from dataclasses import dataclass
from typing import Self

from vllm_kvplug.config.settings import vllm_transfer_config
from vllm_kvplug.models.catalog import geometry_file, resolve
from vllm_kvplug.models.shape import Model
from vllm_kvplug.models.sizing import Cache, EngineFlags, size_caches, split_into_groups
from vllm_kvplug.projection.geometry import DEFAULT_CHUNK_TOKENS, Geometry
from vllm_kvplug.projection.kinds import Group


@dataclass(frozen=True, slots=True)
class Plan:
    model: Model
    deployment: EngineFlags
    caches: tuple[Cache, ...]
    geometry: Geometry

    @classmethod
    def of(cls, name: str, deployment: EngineFlags, chunk_tokens: int | None = None) -> Self:
        """For the model that a user named. Raises what the connector would raise at start-up."""
        model = resolve(name)
        if chunk_tokens is None and geometry_file(name):
            chunk_tokens = model.chunk_tokens  # A user's size is taken or refused, never rounded.
        caches = size_caches(model, deployment)
        groups = (cache.group for cache, _ in split_into_groups(caches))
        geometry = Geometry.of(groups, chunk_tokens, model.chunk_tokens or DEFAULT_CHUNK_TOKENS)
        return cls(model, deployment, tuple(caches), geometry)

    @property
    def tokens_per_block(self) -> int:
        """The attention span, DCP included."""
        return self.caches[0].group.tokens_per_block

    def rank_bytes(self, kind: type[Group]) -> int:
        """On the rank that has the most: of a chunk, a full window or a state, by `kind`."""
        for cache in self.caches:
            if isinstance(cache.group, kind):
                tokens = range(getattr(cache.group, "window_tokens", self.geometry.chunk_tokens))
                return max(cache.rank_bytes(tokens, stage) for stage in range(self.deployment.pp))
        return 0

    def conversation_bytes(self, tokens: int) -> int:
        """What all ranks store in order to continue after `tokens`: chunks and one resume point."""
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
        deployment, dtype = self.deployment, self.deployment.kv_cache_dtype
        flags: dict[str, object] = {
            "tensor-parallel-size": deployment.tp > 1 and deployment.tp,
            "decode-context-parallel-size": deployment.dcp > 1 and deployment.dcp,
            "pipeline-parallel-size": deployment.pp > 1 and deployment.pp,
            "kv-cache-dtype": dtype != "auto" and dtype,
            "block-size": deployment.block_size or self.model.block_size,
        }
        if tokens := deployment.speculative_tokens:
            flags["speculative-config"] = _json({"method": "mtp", "num_speculative_tokens": tokens})
        flags["enable-prefix-caching"] = self.model.state is not None
        flags["kv-transfer-config"] = _json(vllm_transfer_config(settings))
        served = self.model.repositories[0] if self.model.repositories else "MODEL"
        return [
            f"vllm serve {shlex.quote(served)}",
            *(
                f"--{name}" if value is True else f"--{name} {shlex.quote(str(value))}"
                for name, value in flags.items()
                if value
            ),
        ]


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
