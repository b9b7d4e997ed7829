"""The plot of `kvplug replay`: hit rate against pool size."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.models.policies import CachePolicy
from vllm_kvplug.models.replay import ReplayResult
from vllm_kvplug.sizes import format_size

FORMATS = (".png", ".svg", ".pdf")
_STYLES = (("#0b6e4f", "o-"), ("#5b8fc9", "s--"), ("#d08a1d", "^--"), ("#8a8a8a", "v--"))


def check_plot(path: Path) -> None:
    """Raise now if `draw` would fail, rather than after minutes of replay."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib: install it, or this package's `plot` extra")
    if path.suffix.lower() not in FORMATS:
        raise ConfigError(f"--plot: the file's name must end in one of {', '.join(FORMATS)}")
    if not path.parent.is_dir():
        raise ConfigError(f"--plot: there is no folder {str(path.parent)!r}")


def draw(path: Path, title: str, results: Mapping[CachePolicy, Sequence[ReplayResult]]) -> None:
    """One line per policy. The first is drawn on top, with its values labelled."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(7.5, 4.4), dpi=130, layout="constrained")
    axes = figure.subplots()
    for index, (policy, points) in enumerate(results.items()):
        rates = dict(sorted((each.pool_bytes, each.token_hit_rate) for each in points))
        color, line = _STYLES[index % len(_STYLES)]
        sizes, label = list(rates), policy.label
        axes.plot(sizes, list(rates.values()), line, color=color, label=label, zorder=9 - index)
        for size_bytes, rate in rates.items() if index == 0 else ():
            axes.annotate(
                f"{rate:.1%}",
                (size_bytes, rate),
                (0, 8),
                textcoords="offset points",
                ha="center",
                color=color,
            )
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [format_size(size_bytes) for size_bytes in sizes])
    axes.minorticks_off()
    axes.margins(0.07, 0.12)
    axes.set(xlabel="pool size", ylabel="input tokens reused", ylim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_title(title, parse_math=False, fontsize=10)
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9)
    try:
        figure.savefig(path)
    except OSError as error:
        raise ConfigError(f"cannot write {str(path)!r}: {error.strerror}") from None
