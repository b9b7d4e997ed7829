"""`kvplug plan`: a deployment's geometry and sizes, without starting it."""

import json
from typing import Annotated

import typer

from vllm_kvplug.cli import deployment as flag
from vllm_kvplug.cli.options import ChunkTokens, Json
from vllm_kvplug.cli.plan_report import plan_fields, print_plan
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.models.catalog import geometry_file
from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.models.plan import DeploymentPlan

EXAMPLE_POOL_BYTES = 64 << 30


def plan(
    model: Annotated[str, typer.Argument(help=flag.MODEL_HELP)],
    tp: flag.Tp = 1,
    dcp: flag.Dcp = 1,
    pp: flag.Pp = 1,
    kv_cache_dtype: flag.KvCacheDtype = "auto",
    block_size: flag.BlockSize = None,
    speculative_tokens: flag.SpeculativeTokens = 0,
    mamba_ssm_cache_dtype: flag.StateDtype = "auto",
    chunk_tokens: ChunkTokens = None,
    pool_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Count conversations in a pool of this size.")
    ] = None,
    other: Annotated[
        str | None,
        typer.Option(
            "--with",
            metavar="FLAGS",
            help="Say instead whether it shares a cache with the deployment that differs by these "
            'flags, as in "--tp 4 --engine sglang". They may name another model.',
        ),
    ] = None,
    engine: flag.Engine = None,
    page_size: flag.PageSize = None,
    as_json: Json = False,
) -> None:
    """Show a model's blocks, chunks and states, and the engine command. Needs no GPU or engine.

    Example: kvplug plan kimi-k3 --tp 8 --dcp 8 --kv-cache-dtype fp8 --pool-size 256GiB
    """
    settings = Settings.parse({"pool_size": pool_size, "chunk_tokens": chunk_tokens})
    deployment = EngineFlags(
        tp, dcp, pp, kv_cache_dtype, block_size, speculative_tokens, mamba_ssm_cache_dtype
    )
    if other is not None:
        from vllm_kvplug.cli.plan_sharing import print_sharing
        from vllm_kvplug.cli.plan_with import Described

        first = Described(
            model, "vllm" if engine is None else engine, page_size, chunk_tokens, deployment
        )
        print_sharing(first, other, as_json)
        return
    if engine is not None or page_size is not None:
        raise ConfigError(
            "--engine and --page-size describe a deployment for --with, which is missing; "
            "without them, a plan covers both engines"
        )
    planned = DeploymentPlan.of(model, deployment, settings.chunk_tokens)
    file = geometry_file(model)
    given = {
        "pool_size": pool_size,
        "chunk_tokens": settings.chunk_tokens,
        "geometry": file and str(file),
    }
    command = planned.vllm_command({key: value for key, value in given.items() if value})
    pool_bytes = settings.pool_size or EXAMPLE_POOL_BYTES
    if as_json:
        print(json.dumps({"model": model, **plan_fields(planned, pool_bytes, command)}))
    else:
        print_plan(model, planned, pool_bytes, command)
