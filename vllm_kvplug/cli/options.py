"""The options that several commands share: settings, and `--json`."""

from typing import Annotated

import typer

Socket = Annotated[
    str | None,
    typer.Option(
        metavar="PATH", help="The pool's socket. Default: $KVPLUG_SOCKET, or one per user."
    ),
]
Config = Annotated[str | None, typer.Option(metavar="FILE", help="A TOML file of settings.")]
PoolSize = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Pool size, as in 64GiB. Default: 25% of free memory."),
]
NewPoolSize = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Resize the pool, and keep what fits.")
]
ChunkTokens = Annotated[
    str | None,
    typer.Option(metavar="N", help="Tokens per chunk. Default: the model config's, or about 256."),
]
Storage = Annotated[
    list[str] | None, typer.Option(metavar="URL", help="A storage tier. Repeat it for several.")
]
Listen = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Where the pool serves its peers.")
]
Metrics = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics.")]
ModelQuota = Annotated[
    str | None, typer.Option(metavar="SHARE", help="The most for one model, as in 50%.")
]
TenantQuota = Annotated[
    str | None, typer.Option(metavar="SHARE", help="The most for one cache_salt.")
]
PinBudget = Annotated[
    str | None, typer.Option(metavar="SHARE", help="The most that requests may pin. Default: 10%.")
]
Ttl = Annotated[str | None, typer.Option(metavar="TIME", help="Serve nothing older, as in 12h.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
