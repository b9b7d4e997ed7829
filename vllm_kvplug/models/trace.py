"""Turns a trace, which has one hash id per prompt block, into requests of placeholder tokens."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.models.trace_formats import MAX_TOKENS, TraceEntry, TraceFile

logger = logging.getLogger(__name__)

MOONCAKE_BLOCK_TOKENS = 512
MAX_BLOCKS = 1 << 24
"""The limit for a whole trace, which is kept in memory. Each request counts as one more block."""

TokenRun = tuple[int, int]
"""A placeholder token, and how many times it is repeated."""


class TraceRequest(NamedTuple):
    prompt: Sequence[TokenRun]
    reply: Sequence[TokenRun] = ()
    partial_block_tokens: int = 0
    """The tokens in the last, partial block. The trace cannot show which prompts share them."""


class Turns(StrEnum):
    """What a line with a `session_id` lists."""

    AUTO = "auto"
    """New tokens, unless most turns start with the same id as the turn before."""
    NEW_TOKENS = "new-tokens"
    """What follows the session's earlier turns and their replies, as in AIPerf."""
    WHOLE_PROMPTS = "whole-prompts"


def read_trace(
    path: Path,
    block_tokens: int = MOONCAKE_BLOCK_TOKENS,
    *,
    replies: bool = False,
    turns: Turns = Turns.AUTO,
    warn: Callable[[str], object] = logger.warning,
) -> list[TraceRequest]:
    """The requests, in the file's order. A reply is shared only with its session's later turns."""
    if not 1 <= block_tokens <= MAX_TOKENS:
        raise ConfigError(f"a trace's block is between 1 and {MAX_TOKENS:,} tokens")
    file, source = TraceFile(path, block_tokens), _TokenSource()
    sessions, requests, blocks = _SessionHistories(turns), list[TraceRequest](), 0
    tokens_per_block = max(block_tokens, MOONCAKE_BLOCK_TOKENS)
    for entry in file.entries():
        blocks += 1 + max(len(entry.hash_ids), entry.input_tokens // tokens_per_block)
        request = source.request(entry, replies)
        sessions.add(len(requests), entry, request)
        requests.append(request)
        if blocks + (sessions.history_blocks if sessions.accumulate else 0) > MAX_BLOCKS:
            raise file.error_at_entry(
                f"the limit is {MAX_BLOCKS:,} requests and blocks in all, with each turn's history"
            )
        if sessions.accumulate and sessions.longest_prompt_tokens > MAX_TOKENS:
            raise file.error_at_entry(
                f"with its history, a prompt's limit is {MAX_TOKENS:,} tokens"
            )
    if not any(request.prompt for request in requests):
        raise ConfigError(f"{str(path)!r} has no request with a prompt")

    if sessions.accumulate:
        sessions.prepend_histories(requests, source)
    elif turns is Turns.AUTO:
        warn(
            "most turns of a session start as the turn before does, so each line is read as a "
            "whole prompt; if lines list only new tokens, as in AIPerf, give --turns new-tokens"
        )
    if file.unknown_fields:
        warn(
            f"replay ignores {', '.join(map(repr, file.unknown_fields))} in this trace; "
            "if that changes which tokens are equal, the hit rate is wrong"
        )
    return requests


class _TokenSource:
    """Hands out placeholder tokens: one per hash id, and a new one for text that has no id."""

    def __init__(self) -> None:
        self._new_token = itertools.count().__next__
        self._scopes: dict[Hashable, dict[str, int]] = defaultdict(
            lambda: defaultdict(self._new_token)
        )

    def unique(self, length: int) -> list[TokenRun]:
        return [(self._new_token(), length)] if length else []

    def request(self, entry: TraceEntry, with_reply: bool) -> TraceRequest:
        token_of, size = self._scopes[entry.scope], entry.block_tokens
        tokens = [token_of[each] for each in entry.hash_ids]
        whole_blocks = min(entry.input_tokens // size, len(tokens))
        rest_tokens = entry.input_tokens - whole_blocks * size
        prompt = [(token, size) for token in tokens[:whole_blocks]]
        if rest_tokens and len(tokens) > whole_blocks:
            prompt.append((tokens[whole_blocks], rest_tokens))
        else:
            prompt += self.unique(rest_tokens)
        return TraceRequest(
            prompt, self.unique(entry.output_tokens if with_reply else 0), rest_tokens
        )


@dataclass(slots=True)
class _SessionHistory:
    turns: list[tuple[int, int]] = field(default_factory=list)
    """Per turn: its index among the requests, and the length of its reply."""
    first_id: str | None = None
    """The first hash id of the latest turn."""
    runs: int = 0
    tokens: int = 0


class _SessionHistories:
    """Prepends each session's earlier turns to its later ones.

    The histories' total size is quadratic in the turns. So they are only measured while the trace
    is read, and are built at the end if they are needed and within the limit.

    """

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._sessions: dict[str, _SessionHistory] = defaultdict(_SessionHistory)
        self._later_turns = self._repeating_turns = 0
        self.history_blocks = self.longest_prompt_tokens = 0

    @property
    def accumulate(self) -> bool:
        """Whether lines list only new tokens, judging by the lines read so far."""
        if self._turns is Turns.AUTO:
            return 2 * self._repeating_turns <= self._later_turns
        return self._turns is Turns.NEW_TOKENS

    def add(self, index: int, entry: TraceEntry, request: TraceRequest) -> None:
        if entry.session is None:
            return
        session, first_id = self._sessions[entry.session], next(iter(entry.hash_ids), None)
        if session.turns:
            self._later_turns += 1
            self._repeating_turns += first_id is not None and first_id == session.first_id
        self.history_blocks += max(session.runs, session.tokens // MOONCAKE_BLOCK_TOKENS)
        prompt_tokens = session.tokens + entry.input_tokens
        self.longest_prompt_tokens = max(self.longest_prompt_tokens, prompt_tokens)
        session.turns.append((index, entry.output_tokens))
        session.first_id = first_id
        session.runs += len(request.prompt) + bool(entry.output_tokens)
        session.tokens = prompt_tokens + entry.output_tokens

    def prepend_histories(self, requests: list[TraceRequest], source: _TokenSource) -> None:
        for session in self._sessions.values():
            for (index, reply_tokens), (later, _) in itertools.pairwise(session.turns):
                turn, next_turn = requests[index], requests[later]
                reply = turn.reply or source.unique(reply_tokens)
                requests[index] = turn._replace(partial_block_tokens=0)
                requests[later] = next_turn._replace(
                    prompt=[*turn.prompt, *reply, *next_turn.prompt]
                )
