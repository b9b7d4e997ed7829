"""TOML files as editors save them: with a BOM, in UTF-16, or with any line ending."""

import io
import json
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.sizes import format_size

MAX_CONFIG_BYTES = 1 << 20


def read_limited(path: Path, max_bytes: int) -> bytes:
    """A user's file, unless it is larger than `max_bytes`."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {str(path)!r}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise ConfigError(f"{str(path)!r} is over the limit of {format_size(max_bytes)}")
    return data


def read_toml(path: Path) -> dict[str, Any]:
    name, data = repr(str(path)), read_limited(path, MAX_CONFIG_BYTES)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ConfigError(f"{name} is not UTF-8 (at byte {error.start}): save it so") from None
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name} is not valid TOML: {error}{_hint(text, str(error))}") from None


def _hint(text: str, error: str) -> str:
    """The likely cause of a TOML error. It never quotes the line, which may hold a password."""
    if not (place := re.search(r"\(at line (\d+), column (\d+)\)$", error)):
        return ""
    line, column = text.split("\n")[int(place[1]) - 1], int(place[2]) - 1
    if not (character := line[column : column + 1]).isascii():
        return f"; retype the {unicodedata.name(character, 'character').lower()} there"
    if line.startswith("```"):
        return "; remove the Markdown fence"
    if re.match(r"""\s*[\w-]+\s*=\s*[^\s"'\[{]""", line) and error.startswith(
        ("Invalid value", "Expected newline")
    ):
        return '; text needs quotes, as in pool_size = "64GiB"'
    return ""
