"""Text and tables for a terminal."""

from collections.abc import Iterable, Sequence

from rich.table import Column, Table


def printable(text: str) -> str:
    """`text` with its control characters, line ends included, written as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> Table:
    """A borderless table. The first `text_columns` are aligned left, and the others right."""
    columns = (
        Column(heading, justify="left" if index < text_columns else "right", overflow="fold")
        for index, heading in enumerate(headings)
    )
    result = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        result.add_row(*row)
    return result
