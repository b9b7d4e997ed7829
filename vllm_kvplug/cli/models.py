"""`kvplug models`: the bundled geometry configs."""

import json
from typing import Annotated

import typer
from rich.console import Console

from vllm_kvplug.cli.options import Json
from vllm_kvplug.cli.terminal import table
from vllm_kvplug.models.catalog import bundled, bundled_text
from vllm_kvplug.models.shape import TABLE_LETTERS, Model


def models(
    name: Annotated[str | None, typer.Argument(help="Print this config's TOML.")] = None,
    as_json: Json = False,
) -> None:
    """List the bundled model configs, or print one as the start of your own geometry file.

    Example: kvplug models kimi-k3 > my-model.toml
    """
    if name is not None:
        name, text = bundled_text(name)
        print(json.dumps(_fields(name, bundled()[name])) if as_json else text.rstrip())
    elif as_json:
        print(json.dumps([_fields(*item) for item in bundled().items()]))
    else:
        rows = [(key, _layers(model), model.repositories[0]) for key, model in bundled().items()]
        listing = table(("name", "layers", "Hugging Face id"), rows, text_columns=3)
        listing.columns[0].no_wrap = True
        Console().print(listing)


def _fields(name: str, model: Model) -> dict[str, object]:
    return {
        "name": name,
        "repositories": model.repositories,
        "source": model.source,
        "layers": model.layer_counts,
        "known": not model.unknown,
    }


def _layers(model: Model) -> str:
    counts = [f"{n} {name}" for name, n in model.layer_counts.items() if name in TABLE_LETTERS]
    return " + ".join(counts + ["extra caches"] * bool(model.extra))
