"""The answer of `kvplug plan --with`, as text and as JSON."""

import json
from dataclasses import asdict

from rich.console import Console

from vllm_kvplug.cli.plan_with import Described
from vllm_kvplug.cli.terminal import printable, table
from vllm_kvplug.connector.identity import without_paths
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.models.deployed import Deployed
from vllm_kvplug.models.portability import SGLANG
from vllm_kvplug.models.shape import Model
from vllm_kvplug.models.sharing import Sharing, sharing

NAMES = "A", "B"
_ANSWERS = {True: "yes", False: "no", None: "unknown"}
_ASSUMED = (
    "This assumes the same weights, config files, --dtype and kind of device, attention backends "
    "that kvplug knows, and no overrides. Each engine logs whose cache it reads, and why not."
)


def print_sharing(first: Described, changes: str, as_json: bool) -> None:
    a = first.deployed()
    try:
        second = first.changed_by(changes)
        b = second.deployed()
    except ConfigError as error:
        raise ConfigError(f"--with: {error}") from None
    if second.page_size is not None and SGLANG not in (a.engine.name, b.engine.name):
        raise ConfigError("--page-size is SGLang's; add --engine sglang, or use --block-size")

    apart = _how_models_differ(a.model, b.model)
    directions = {
        (reader, writer): Sharing(False, apart) if apart else sharing(*pair)
        for reader, writer, pair in (("A", "B", (a, b)), ("B", "A", (b, a)))
    }
    notes = [_ASSUMED] if any(each.shares for each in directions.values()) else []
    deployments = dict(zip(NAMES, ((first.model, a), (second.model, b)), strict=True))
    if as_json:
        fields = {
            "deployments": {name: _fields(*each) for name, each in deployments.items()},
            "sharing": [
                {"reader": reader, "writer": writer, **asdict(each)}
                for (reader, writer), each in directions.items()
            ],
            "notes": notes,
        }
        print(json.dumps(fields))
        return
    console = Console(highlight=False, markup=False, emoji=False)
    for name, each in deployments.items():
        console.print(printable(f"{name}: {_title(*each)}"), style="bold")
    rows = (
        (f"{reader} reads {writer}", _ANSWERS[each.shares], printable(_detail(each)))
        for (reader, writer), each in directions.items()
    )
    listing = table(("", "", ""), rows, text_columns=3)
    listing.show_header = False
    listing.columns[0].no_wrap = listing.columns[1].no_wrap = True
    for section in (listing, *notes):
        console.print()
        console.print(section)


def _how_models_differ(a: Model, b: Model) -> str:
    """Empty if they may be one checkpoint. A geometry file has only a part of its config."""
    if a.caches != b.caches:
        return "they serve different models"
    if a.source and b.source and a.repositories[:1] != b.repositories[:1]:
        return "they serve different weights"
    are_whole = "model_type" in a.config and "model_type" in b.config
    if are_whole and without_paths(a.config) != without_paths(b.config):
        return "they differ in the model's config files"
    return ""


def _fields(model: str, deployed: Deployed) -> dict[str, object]:
    flags, is_sglang = deployed.flags, deployed.engine.name == SGLANG
    return {
        "model": model,
        "engine": deployed.engine.name.lower(),
        "version": deployed.engine.version,
        "tp": flags.tp,
        "dcp": flags.dcp,
        "pp": flags.pp,
        "kv_cache_dtype": deployed.kv_dtype,
        "mamba_ssm_cache_dtype": deployed.state_dtype or None,
        "block_size": None if is_sglang else flags.block_size,
        "page_size": flags.block_size if is_sglang else None,
        "speculative_tokens": flags.speculative_tokens,
    }


def _title(model: str, deployed: Deployed) -> str:
    flags, (engine, version) = deployed.flags, deployed.engine
    parts = (
        f"{model} on {engine} {version} at TP {flags.tp}, DCP {flags.dcp}, PP {flags.pp}",
        f"KV dtype {deployed.kv_dtype}",
        deployed.state_dtype and f"state {deployed.state_dtype}",
        flags.block_size and f"{'page' if engine == SGLANG else 'block'} size {flags.block_size:,}",
        flags.speculative_tokens and "with drafts",
    )
    return ", ".join(str(part) for part in parts if part)


def _detail(each: Sharing) -> str:
    if not each.shares:
        return each.reason
    how = "converting on load" if each.converts else "under the same keys"
    return f"{how}; {each.limit}" if each.limit else how
