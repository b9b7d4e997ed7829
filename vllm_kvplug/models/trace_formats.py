"""Reads trace files: Mooncake's lines, with AIPerf's sessions, and kv-cache-tester's objects."""

import gzip
import io
import itertools
import json
import math
import zlib
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from vllm_kvplug.errors import ConfigError

MAX_LINE_CHARACTERS = 16 << 20
MAX_TOKENS = 1 << 24
_MAX_UNKNOWN_FIELDS = 8
_GZIP_MAGIC = b"\x1f\x8b"

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_HashIds = list[int | float | str]


class _MooncakeLine(msgspec.Struct):
    input_length: _Tokens
    hash_ids: _HashIds
    output_length: _Tokens | None = None
    session_id: Any = None


class _Conversation(msgspec.Struct):
    requests: list[dict[str, Any]]
    block_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)] = 64
    hash_id_scope: str | None = None


class _Subagent(msgspec.Struct):
    requests: list[dict[str, Any]]


class _ModelCall(msgspec.Struct, rename={"input_length": "in", "output_length": "out"}):
    input_length: _Tokens
    hash_ids: _HashIds = []
    output_length: _Tokens | None = None


_Record = TypeVar("_Record", _MooncakeLine, _Conversation, _Subagent, _ModelCall)
_KNOWN_FIELDS = {
    record: {*record.__struct_encode_fields__, *harmless.split()}
    for record, harmless in [
        (_MooncakeLine, "timestamp delay type id request_id"),
        (_Conversation, "id models tool_tokens system_tokens totals"),
        (_ModelCall, "t type model input_types output_types stop api_time think_time ttft"),
        (
            _Subagent,
            "t type agent_id subagent_type status models duration_ms total_tokens tool_use_count "
            "tool_tokens system_tokens",
        ),
    ]
}
"""The fields that are read, and those that do not affect which tokens are equal."""


class TraceEntry(NamedTuple):
    """A request, as its file lists it."""

    input_tokens: int
    output_tokens: int
    hash_ids: list[str]
    block_tokens: int
    scope: Hashable = None
    """Equal ids mean equal blocks only within one scope."""
    session: str | None = None


class TraceFile:
    def __init__(self, path: Path, block_tokens: int) -> None:
        """`block_tokens` applies to a format that does not state its block size."""
        self._path = path
        self._block_tokens = block_tokens
        self._line = 0
        self._within: list[int] = []
        self._new_scope = itertools.count().__next__
        self._conversations = 0
        self.unknown_fields: list[str] = []
        """The first few fields that `entries` ignored."""

    def entries(self) -> Iterator[TraceEntry]:
        for text in self._texts():
            try:
                record = self._parse(text)
                if "requests" in record and "input_length" not in record:
                    yield from self._read_conversation(record)
                else:
                    yield self._read_line(record)
            except (ValueError, RecursionError, msgspec.ValidationError) as error:
                raise self.error_at_entry(str(error).replace("`$.", "`")) from None

    def error_at_entry(self, cause: str) -> ConfigError:
        """An error that names the file and line of the latest entry."""
        within = ".".join(f"requests[{index}]" for index in self._within[:4])
        place = filter(None, (repr(str(self._path)), f"line {self._line}", within))
        return ConfigError(f"{', '.join(place)}: {cause}")

    def _read_line(self, record: dict[str, Any]) -> TraceEntry:
        session = _session(record.get("session_id"))
        line = self._convert(
            record if session is None else {"hash_ids": []} | record, _MooncakeLine
        )
        if line.hash_ids or session is None:
            _check_block_count(line, self._block_tokens)
        return _entry(line, self._block_tokens)._replace(session=session)

    def _read_conversation(self, record: dict[str, Any]) -> Iterator[TraceEntry]:
        conversation = self._convert(record, _Conversation)
        self._conversations += 1
        subagents_share_ids = conversation.hash_id_scope in ("local", "global")
        # Tools disagree on whether `global` reaches past one conversation.
        if conversation.hash_id_scope not in (None, "per_context", "local") and (
            self._conversations > 1 or not subagents_share_ids
        ):
            self._note_unknown("hash_id_scope")

        def read(requests: list[dict[str, Any]], scope: int) -> Iterator[TraceEntry]:
            for index, request in enumerate(requests):
                self._within.append(index)
                if "requests" in request or request.get("type") == "subagent":
                    inner = self._convert({"requests": []} | request, _Subagent).requests
                    yield from read(inner, scope if subagents_share_ids else self._new_scope())
                else:
                    call = self._convert(request, _ModelCall)
                    yield _entry(call, conversation.block_size)._replace(scope=scope)
                self._within.pop()

        return read(conversation.requests, self._new_scope())

    def _convert(self, record: dict[str, Any], kind: type[_Record]) -> _Record:
        for name in sorted(record.keys() - _KNOWN_FIELDS[kind]):
            self._note_unknown(name[:40])
        return msgspec.convert(record, kind, strict=False)

    def _note_unknown(self, name: str) -> None:
        if len(self.unknown_fields) < _MAX_UNKNOWN_FIELDS and name not in self.unknown_fields:
            self.unknown_fields.append(name)

    def _parse(self, text: str) -> dict[str, Any]:
        if not text.startswith("{"):
            raise ValueError(
                f"a trace has one JSON object per line, but this starts with {text[:20]!r}"
            )
        try:
            # Not msgspec: Python writes a missing timestamp as `NaN`.
            record: dict[str, Any] = json.loads(text)
        except json.JSONDecodeError as error:
            self._line += error.lineno - 1
            raise ValueError(f"not valid JSON at column {error.colno}: {error.msg}") from None
        return record

    def _texts(self) -> Iterator[str]:
        """The lines that are not blank. A lone `{` opens an object that fills the file."""
        try:
            with self._path.open("rb") as raw:
                file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
                text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="replace")
                while line := text.readline(MAX_LINE_CHARACTERS):
                    self._line += 1
                    if line.strip() == "{":
                        line += text.read(MAX_LINE_CHARACTERS - len(line))
                    if len(line) == MAX_LINE_CHARACTERS:
                        raise self.error_at_entry(
                            f"the limit is {MAX_LINE_CHARACTERS:,} characters"
                        )
                    if line := line.strip().removeprefix("\ufeff"):
                        yield line
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise ConfigError(f"cannot read {str(self._path)!r}: {cause}") from None


def _entry(record: _MooncakeLine | _ModelCall, block_tokens: int) -> TraceEntry:
    hash_ids = [_name(each) for each in record.hash_ids]
    return TraceEntry(record.input_length, record.output_length or 0, hash_ids, block_tokens)


def _name(identifier: object) -> str:
    """The same name for 7, 7.0 and "7", since tools that rewrite a trace mix them."""
    return str(identifier).removesuffix(".0")


def _session(session_id: object) -> str | None:
    missing = session_id in (None, "") or (isinstance(session_id, float) and math.isnan(session_id))
    if missing:
        return None
    return session_id if isinstance(session_id, str) else _name(session_id)


def _check_block_count(line: _MooncakeLine, block_tokens: int) -> None:
    """The last, partial block may have an id or not."""
    ids, blocks = len(line.hash_ids), line.input_length / block_tokens
    if not math.floor(blocks) <= ids <= math.ceil(blocks):
        raise ValueError(
            f"{line.input_length:,} tokens are {math.ceil(blocks):,} blocks of {block_tokens:,}, "
            f"but hash_ids has {ids:,}; if the trace's blocks differ, give --trace-block-tokens"
        )
