"""`kvplug bench copy`."""

import json
import re
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table

from vllm_kvplug.errors import ConfigError

if TYPE_CHECKING:
    import torch

    from vllm_kvplug.cli.bench.copy_speed import Speed


def bench_copy(
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of objects.")] = False,
    device: Annotated[str, typer.Option(help="Where the pages lie: cpu, cuda or cuda:N.")] = "cpu",
) -> None:
    """Time stores and loads beside a memcpy of the same bytes.

    Each case copies at least 256 MiB of a real model's cache, on one thread, and checks the bytes.

    On a GPU, the memcpy is one copy to or from pinned memory.

    Example: kvplug bench copy --device cuda --json
    """
    place = _device(device)
    from vllm_kvplug.cli.bench.copy_cases import CASES
    from vllm_kvplug.cli.bench.copy_speed import measure
    from vllm_kvplug.transfer.select import copier_for

    copier, speeds = copier_for(place), []
    for case in CASES:
        if place.type == "cpu" or not case.cpu_only:
            with Console(stderr=True).status(case.name):
                speeds.append(measure(case, copier, place))
    if as_json:
        print(json.dumps([speed._asdict() for speed in speeds], indent=2))
    else:
        Console().print(_table(speeds))


def _device(name: str) -> "torch.device":
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]{1,3}))?", name)):
        raise ConfigError(f"--device {name!r} is not cpu, cuda or cuda:N")
    try:
        import torch
    except ImportError as error:
        raise ConfigError(
            "bench copy needs torch: run it in the engine's environment, "
            "or `pip install torch numba`"
        ) from error
    if name == "cpu":
        return torch.device("cpu")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise ConfigError(f"--device {name}: torch {torch.__version__} finds {count} CUDA devices")
    return torch.device("cuda", index)


def _table(speeds: "list[Speed]") -> Table:
    table = Table("case", box=None, pad_edge=False)
    for title in ("MiB", "store\nGB/s", "store vs\nmemcpy", "load\nGB/s", "load vs\nmemcpy"):
        table.add_column(title, justify="right")
    for speed in speeds:
        table.add_row(
            speed.case,
            f"{speed.size_bytes >> 20}",
            f"{speed.store_gb_per_s:.1f}",
            f"{speed.store_vs_memcpy:.2f}",
            f"{speed.load_gb_per_s:.1f}",
            f"{speed.load_vs_memcpy:.2f}",
        )
    return table
