"""The output of `kvplug plan`, as text and as JSON."""

from dataclasses import asdict

from rich.console import Console
from rich.table import Table
from rich.text import Text

from vllm_kvplug.cli.terminal import printable, table
from vllm_kvplug.models.plan import DeploymentPlan
from vllm_kvplug.models.rows import DS_MLA
from vllm_kvplug.models.sizing import split_into_groups, state_block_sizes
from vllm_kvplug.projection.kinds import (
    ChunkedLocalAttention,
    FullAttention,
    RecurrentState,
    SlidingWindow,
)
from vllm_kvplug.sizes import format_size

CONVERSATION_TOKENS = (4096, 32_768, 131_072)
PICTURE_COLUMNS = 64
_WINDOWS = (SlidingWindow, ChunkedLocalAttention)


def plan_fields(plan: DeploymentPlan, pool_bytes: int, command: list[str]) -> dict[str, object]:
    return {
        "kv_cache_dtype": plan.kv_dtype,
        "tokens_per_block": plan.tokens_per_block,
        "chunk_tokens": plan.geometry.chunk_tokens,
        "chunk_bytes": plan.rank_bytes(FullAttention),
        "state_bytes": plan.rank_bytes(RecurrentState),
        "window_bytes": plan.rank_bytes(*_WINDOWS),
        "groups": [
            {
                "kind": cache.group.kind,
                "cache": cache.name,
                "layers": layers,
                "tokens_per_block": cache.group.tokens_per_block,
            }
            for cache, layers in split_into_groups(plan.caches)
        ],
        "pool_bytes": pool_bytes,
        "conversations": [
            {"tokens": tokens, "bytes": size_bytes, "in_pool": pool_bytes // size_bytes}
            for tokens in CONVERSATION_TOKENS
            for size_bytes in [plan.conversation_bytes(tokens)]
        ],
        "engines": {name.lower(): asdict(verdict) for name, verdict in plan.engines.items()},
        "command": " ".join(command),
        "notes": _notes(plan),
    }


def print_plan(name: str, plan: DeploymentPlan, pool_bytes: int, command: list[str]) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    flags = plan.flags
    title = printable(name)
    title += f" at TP {flags.tp}, DCP {flags.dcp}, PP {flags.pp}, KV dtype {plan.kv_dtype}"
    sections = (
        Text(title, style="bold"),
        _groups(plan),
        _picture(plan),
        _sizes(plan),
        _conversations(plan, pool_bytes),
        _engines(plan),
        *map(printable, _notes(plan)),
    )
    for section in sections:
        console.print(section)
        console.print()
    print(" \\\n  ".join(command))  # Never wrapped, so that it can be pasted.


def _groups(plan: DeploymentPlan) -> Table:
    rows = []
    for index, (cache, layers) in enumerate(split_into_groups(plan.caches)):
        name = f"{index} {cache.group.kind}" + f" ({cache.name})" * bool(plan.model.extra)
        rows.append((printable(name), str(layers), f"{cache.group.tokens_per_block:,}"))
    return table(("group", "layers", "tokens per block"), rows)


def _picture(plan: DeploymentPlan) -> Text:
    """Two bars that show how a block divides into chunks, or a chunk into blocks."""
    sizes = {"block": plan.tokens_per_block, "chunk": plan.geometry.chunk_tokens}
    span_tokens = max(sizes.values())
    picture = Text(no_wrap=True, overflow="crop")
    for (name, tokens), style in zip(sizes.items(), ("blue", "green"), strict=True):
        edges = range(0, span_tokens + 1, tokens)
        if len(edges) > PICTURE_COLUMNS:
            bar = "|" * (PICTURE_COLUMNS + 1)
        else:
            columns = {edge * PICTURE_COLUMNS // span_tokens for edge in edges}
            bar = "".join("|" if at in columns else "=" for at in range(PICTURE_COLUMNS + 1))
        picture.append(f"{name}  ").append(bar, style).append("\n")
    (small, small_tokens), (large, _) = sorted(sizes.items(), key=lambda item: item[1])
    count = f"{span_tokens / small_tokens:,.2f}".rstrip("0").rstrip(".")
    plural = "s" * (span_tokens != small_tokens)
    return picture.append(
        f"A {large} of {span_tokens:,} tokens is {count} {small}{plural} of {small_tokens:,}."
    )


def _sizes(plan: DeploymentPlan) -> Table:
    sizes = {
        "a chunk": plan.rank_bytes(FullAttention),
        "a window": plan.rank_bytes(*_WINDOWS),
        "a state": plan.rank_bytes(RecurrentState),
    }
    rows = ((name, f"{size:,}", format_size(size)) for name, size in sizes.items() if size)
    return table(("on one rank", "bytes", ""), rows)


def _conversations(plan: DeploymentPlan, pool_bytes: int) -> Table:
    sizes = {tokens: plan.conversation_bytes(tokens) for tokens in CONVERSATION_TOKENS}
    rows = ((f"{n:,} tokens", format_size(s), f"{pool_bytes // s:,}") for n, s in sizes.items())
    headings = "a conversation of", "on all ranks", f"in a pool of {format_size(pool_bytes)}"
    return table(headings, rows)


def _engines(plan: DeploymentPlan) -> Table:
    rows = ((name, each.result, each.reason) for name, each in plan.engines.items())
    listing = table(("engine", "gets", ""), rows, text_columns=3)
    listing.columns[0].no_wrap = listing.columns[1].no_wrap = True
    return listing


def _notes(plan: DeploymentPlan) -> list[str]:
    model = plan.model
    notes = [model.note] if model.note else []
    if len(blocks := state_block_sizes(plan.model, plan.flags)) > 1:
        notes.append(
            f"On a GPU, vLLM 0.35 rounds the block up to {blocks[-1] * plan.flags.dcp:,} "
            "tokens. The command fits both sizes."
        )
    if plan.kv_dtype == DS_MLA and plan.flags.kv_cache_dtype != DS_MLA:
        notes.append(
            "Rows are sized as FlashMLA packs fp8 on Hopper. Other GPUs and backends can have "
            "smaller rows, and a hybrid then has larger blocks."
        )
    if model.local:
        notes.append(
            f"A resume point holds local attention since the last multiple of "
            f"{model.local.window_tokens:,} tokens: nothing at such a length, and up to a whole "
            "window at others."
        )
    if plan.flags.speculative_tokens:
        notes.append("The sizes leave out the drafter's own layers.")
    return notes
