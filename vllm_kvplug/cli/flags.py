"""`kvplug flags`: the flags that plug the cache into an engine."""

import json
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from vllm_kvplug.cli.options import ChunkTokens, Config, Json, PoolSize, Socket, Storage
from vllm_kvplug.config.settings import Settings, vllm_transfer_config
from vllm_kvplug.errors import ConfigError


class EngineName(StrEnum):
    SGLANG = "sglang"
    VLLM = "vllm"


class DisaggregationMode(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


def flags(
    engine: Annotated[EngineName, typer.Argument(help="The engine that will be started.")],
    pool_size: PoolSize = None,
    storage: Storage = None,
    chunk_tokens: ChunkTokens = None,
    resume_points: Annotated[
        str | None,
        typer.Option(
            metavar="KINDS",
            help="Resume points to store: message, boundary, branch, requested, end, all or none.",
        ),
    ] = None,
    geometry: Annotated[
        str | None, typer.Option(metavar="FILE", help="Your own geometry config for the model.")
    ] = None,
    disaggregation_mode: Annotated[
        DisaggregationMode | None,
        typer.Option(help="For an SGLang prefill or decode server: add the flags that it needs."),
    ] = None,
    socket: Socket = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Print an engine's flags, ready for an unquoted $(...). Other settings go in --config.

    Example: sglang serve --model-path MODEL $(kvplug flags sglang)
    """
    given: dict[str, object] = {
        "config": config,
        "socket": socket,
        "pool_size": pool_size,
        "chunk_tokens": chunk_tokens,
        "resume_points": resume_points,
        "geometry": geometry,
        # A shell may take a list's brackets for a pattern, so a single tier is not a list.
        "storage": storage[0] if storage and len(storage) == 1 else storage or None,
    }
    parsed = Settings.parse(given)
    # The engine may start in another folder.
    paths = {"socket": parsed.socket, "geometry": parsed.geometry}
    paths["config"] = Path((config or "").strip()).expanduser().absolute()
    read = {name: str(path) for name, path in paths.items()} | {"chunk_tokens": parsed.chunk_tokens}
    settings = {name: read.get(name, value) for name, value in given.items() if value is not None}
    words = engine_flags(engine, settings)
    if disaggregation_mode:
        if engine is not EngineName.SGLANG:
            raise ConfigError("--disaggregation-mode is only for SGLang")
        words += disaggregation_flags(disaggregation_mode)
    print(json.dumps({"flags": words}) if as_json else " ".join(words))


def engine_flags(engine: EngineName, settings: dict[str, object]) -> list[str]:

    if engine is EngineName.VLLM:
        return ["--kv-transfer-config", _word(vllm_transfer_config(settings))]
    linker = {
        "linker": "KVPlugLinker",
        "linker_module_path": "vllm_kvplug.engines.sglang",
        # Our own deadlines end every lookup and load, so SGLang's shorter one is not needed.
        "prefetch_policy": "wait_complete",
        **({"linker_extra_config": settings} if settings else {}),
    }
    return [
        "--enable-unified-cache-external-linker",
        "--unified-cache-external-linker-backend",
        "dynamic",
        "--unified-cache-external-linker-config",
        _word(linker),
        # By default SGLang keeps no recurrent state at the end of a prompt, so a resend misses.
        "--hybrid-cache-checkpoints-level",
        "3",
    ]


def disaggregation_flags(mode: DisaggregationMode) -> list[str]:
    """A linker needs the radix cache, which an SGLang decode server turns off by default."""
    radix = ["--disaggregation-decode-enable-radix-cache"] if mode == "decode" else []
    return ["--disaggregation-mode", mode, *radix]


def _word(config: object) -> str:
    """JSON as one shell word: spaces and glob characters in its strings are escaped."""
    text = json.dumps(config, separators=(",", ":"))

    def escape(string: re.Match[str]) -> str:
        return re.sub(r"[ *?\[\](\x7f]", lambda special: f"\\u{ord(special[0]):04x}", string[0])

    return re.sub(r'"(?:[^"\\]|\\.)*"', escape, text)
