"""`kvplug bench copy`."""

import json
import re
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from vllm_kvplug.cli.options import Json
from vllm_kvplug.cli.terminal import table
from vllm_kvplug.errors import ConfigError

if TYPE_CHECKING:
    import torch

_HEADINGS = "case", "MiB", "store\nGB/s", "store vs\nmemcpy", "load\nGB/s", "load vs\nmemcpy"


def bench_copy(
    as_json: Json = False,
    device: Annotated[
        str, typer.Option(help="The KV cache's device: cpu, cuda or cuda:N.")
    ] = "cpu",
) -> None:
    """Time stores and loads, relative to a memcpy of the same bytes.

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
        if case.runs_on(place.type):
            with Console(stderr=True).status(case.name):
                speeds.append(measure(case, copier, place))
    if as_json:
        print(json.dumps([speed._asdict() for speed in speeds], indent=2))
    else:
        rows = []
        for case_name, size_bytes, store, load, store_ratio, load_ratio in speeds:
            figures = f"{store:.1f}", f"{store_ratio:.2f}", f"{load:.1f}", f"{load_ratio:.2f}"
            rows.append((case_name, str(size_bytes >> 20), *figures))
        Console().print(table(_HEADINGS, rows))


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
