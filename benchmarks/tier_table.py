"""What the benchmarks of tiers share: their workload, and a row for each size of record."""

from benchmarks.markdown import markdown_table
from benchmarks.spread import Spread
from vllm_kvplug.sizes import format_size

ROUNDS = 15
TOTAL_BYTES = 256 << 20


def table(time_rounds, record_sizes_bytes, columns):
    """`columns` has, for each heading, the figure that it takes from a round's times."""
    rows = []
    for record_bytes in record_sizes_bytes:
        timed = time_rounds(record_bytes, TOTAL_BYTES // record_bytes, ROUNDS)
        figures = (Spread.of(map(figure, timed)) for figure in columns.values())
        rows.append([format_size(record_bytes), *map(str, figures)])
    return markdown_table(["record", *columns], rows)
