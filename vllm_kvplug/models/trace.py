"""Reads a trace in Mooncake's format: JSON Lines, with an id for each block of a prompt."""

import codecs
import gzip
import io
import itertools
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from vllm_kvplug.errors import ConfigError

MOONCAKE_BLOCK_TOKENS = 512
MAX_LINE_CHARACTERS = 16 << 20
MAX_TOKENS = 1 << 24
MAX_BLOCKS = 1 << 24
"""In a whole trace, which is kept in memory. Each line counts as one more."""
_GZIP_MAGIC = b"\x1f\x8b"

Run = tuple[int, int]
"""A stand-in token, and how many times it is repeated."""


class Request(NamedTuple):
    prompt: Sequence[Run]
    reply: Sequence[Run] = ()
    blurred_tokens: int = 0
    """How many of the prompt's last tokens a longer prompt may share without the trace showing."""


class _Line(msgspec.Struct):
    input_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
    hash_ids: list[int | float | str]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)] | None = None


def read_trace(
    path: Path, block_tokens: int = MOONCAKE_BLOCK_TOKENS, *, replies: bool = False
) -> list[Request]:
    """The requests, in the file's order. A trace has no ids for `replies`, so each is unique."""
    if not 1 <= block_tokens <= MAX_TOKENS:
        raise ConfigError(f"a trace's block is between 1 and {MAX_TOKENS:,} tokens")
    new_token = itertools.count().__next__
    token_of: dict[str, int] = defaultdict(new_token)
    requests, blocks = [], 0
    for number, text in _lines(path):
        try:
            line = _parse(text)
            _check_block_count(line, block_tokens)
            if (blocks := blocks + len(line.hash_ids) + 1) > MAX_BLOCKS:
                raise ValueError(f"the limit is {MAX_BLOCKS:,} lines and hash ids in all")
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            cause = str(error).replace("`$.", "`")
            raise ConfigError(f"{str(path)!r}, line {number}: {cause}") from None
        whole_blocks, rest_tokens = divmod(line.input_length, block_tokens)
        tokens = [token_of[str(each).removesuffix(".0")] for each in line.hash_ids]
        prompt = [(token, block_tokens) for token in tokens[:whole_blocks]]
        if rest_tokens:
            prompt.append((tokens[-1] if len(tokens) > whole_blocks else new_token(), rest_tokens))
        reply = [(new_token(), line.output_length)] if replies and line.output_length else []
        requests.append(Request(prompt, reply, rest_tokens))
    if not any(request.prompt for request in requests):
        raise ConfigError(f"{str(path)!r} has no request with a prompt")
    return requests


def _parse(text: str) -> _Line:
    if not text.startswith("{"):
        raise ValueError(f"a trace has one JSON object a line, but this starts with {text[:20]!r}")
    try:
        # Not msgspec: Python writes a missing timestamp as `NaN`.
        return msgspec.convert(json.loads(text), _Line, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON at column {error.colno}: {error.msg}") from None


def _check_block_count(line: _Line, block_tokens: int) -> None:
    """The last, partial block may have an id or not."""
    ids, blocks = len(line.hash_ids), line.input_length / block_tokens
    if not math.floor(blocks) <= ids <= math.ceil(blocks):
        raise ValueError(
            f"{line.input_length:,} tokens are {math.ceil(blocks):,} blocks of {block_tokens:,}, "
            f"but hash_ids has {ids:,}; if the trace's blocks differ, give --trace-block-tokens"
        )


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered from 1."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
            utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = io.TextIOWrapper(file, "utf-16" if utf16 else "utf-8-sig", errors="replace")
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise ConfigError(
                        f"{str(path)!r}, line {number}: "
                        f"the limit is {MAX_LINE_CHARACTERS:,} characters"
                    )
                if line := line.strip().removeprefix("\ufeff"):
                    yield number, line
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot read {str(path)!r}: {cause}") from None
