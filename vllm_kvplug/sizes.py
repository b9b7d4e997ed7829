"""Parsing, formatting and rounding of sizes."""

import mmap
import re
from decimal import Decimal

from vllm_kvplug.errors import ConfigError

_NUMBER = r"(?:[1-9][0-9]{0,2}(?:,[0-9]{3}){1,6}|[0-9][0-9_]{0,24}|(?=\.))(?:\.[0-9]{1,20})?"
_QUANTITY = re.compile(rf"\+?({_NUMBER})\s*([a-z]*)")
_UNIT = re.compile(r"([kmgtp])(i?b?)|b|bytes|")


def split_quantity(value: object) -> tuple[Decimal, str] | None:
    """The number and the lower-case unit in `1.5`, `"1,536"` or `"64 GiB"`. Never negative."""
    if isinstance(value, int) and value.bit_length() > 64:
        return None
    text = str(value) if isinstance(value, str | int | float) else ""
    match = _QUANTITY.fullmatch(text.strip().lower())
    return (Decimal(re.sub("[,_]", "", match[1])), match[2]) if match else None


def parse_size(value: object) -> int:
    """Bytes. `GiB`, `Gi` and `g` are powers of 1,024, and `GB` of 1,000, in either case."""
    if (quantity := split_quantity(value)) and (unit := _UNIT.fullmatch(quantity[1])):
        power = "kmgtp".index(unit[1]) + 1 if unit[1] else 0
        if size_bytes := int(quantity[0] * (1000 if unit[2] == "b" else 1024) ** power):
            return size_bytes
    raise ConfigError(f"{quote(value)} is not a size: write one such as 64GiB or 500GB")


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{round(size_bytes, 1):g} {unit}"
        size_bytes /= 1024
    return f"{round(size_bytes, 2):g} TiB"


def whole_pages(size_bytes: int) -> int:
    """Bytes, rounded up to pages of memory."""
    return -(-size_bytes // mmap.PAGESIZE) * mmap.PAGESIZE


def quote(value: object) -> str:
    """`value` for an error message. A URL or a table may hold a password, and is not shown."""
    if isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= 64):
        return repr(value)
    harmless = isinstance(value, str) and len(value) <= 40 and not set(value) & set("@=/")
    return repr(value) if harmless else "the value"
