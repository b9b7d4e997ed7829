"""Turns a trace, which has an id for each block of a prompt, into requests of stand-in tokens."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.models.trace_formats import MAX_TOKENS, Entry, TraceFile

logger = logging.getLogger(__name__)

MOONCAKE_BLOCK_TOKENS = 512
MAX_BLOCKS = 1 << 24
"""In a whole trace, which is kept in memory. Each request counts as one more."""

Run = tuple[int, int]
"""A stand-in token, and how many times it is repeated."""


class Request(NamedTuple):
    prompt: Sequence[Run]
    reply: Sequence[Run] = ()
    blurred_tokens: int = 0
    """How many of the prompt's last tokens a longer prompt may share without the trace showing."""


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
) -> list[Request]:
    """The requests, in the file's order. Only its own session's later turns share a reply."""
    if not 1 <= block_tokens <= MAX_TOKENS:
        raise ConfigError(f"a trace's block is between 1 and {MAX_TOKENS:,} tokens")
    file, text = TraceFile(path, block_tokens), _Text()
    sessions, requests, blocks = _Sessions(turns), list[Request](), 0
    tokens_per_block = max(block_tokens, MOONCAKE_BLOCK_TOKENS)
    for entry in file.entries():
        blocks += 1 + max(len(entry.hash_ids), entry.input_tokens // tokens_per_block)
        request = text.request(entry, replies)
        sessions.add(len(requests), entry, request)
        requests.append(request)
        if blocks + (sessions.history_blocks if sessions.accumulate else 0) > MAX_BLOCKS:
            raise file.refusal(
                f"the limit is {MAX_BLOCKS:,} requests and blocks in all, with each turn's history"
            )
        if sessions.accumulate and sessions.longest_prompt_tokens > MAX_TOKENS:
            raise file.refusal(f"with its history, a prompt's limit is {MAX_TOKENS:,} tokens")
    if not any(request.prompt for request in requests):
        raise ConfigError(f"{str(path)!r} has no request with a prompt")

    if sessions.accumulate:
        sessions.prepend_histories(requests, text)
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


class _Text:
    """Hands out stand-in tokens: one per hash id, and a new one for text that has no id."""

    def __init__(self) -> None:
        self._new_token = itertools.count().__next__
        self._scopes: dict[Hashable, dict[str, int]] = defaultdict(
            lambda: defaultdict(self._new_token)
        )

    def unique(self, length: int) -> list[Run]:
        return [(self._new_token(), length)] if length else []

    def request(self, entry: Entry, with_reply: bool) -> Request:
        token_of, size = self._scopes[entry.scope], entry.block_tokens
        tokens = [token_of[each] for each in entry.hash_ids]
        whole_blocks = min(entry.input_tokens // size, len(tokens))
        rest_tokens = entry.input_tokens - whole_blocks * size
        prompt = [(token, size) for token in tokens[:whole_blocks]]
        if rest_tokens and len(tokens) > whole_blocks:
            prompt.append((tokens[whole_blocks], rest_tokens))
        else:
            prompt += self.unique(rest_tokens)
        return Request(prompt, self.unique(entry.output_tokens if with_reply else 0), rest_tokens)


@dataclass(slots=True)
class _Session:
    turns: list[tuple[int, int]] = field(default_factory=list)
    """Each one's index among the requests, and the tokens of its reply."""
    first_id: str | None = None
    """Of the latest turn."""
    runs: int = 0
    tokens: int = 0


class _Sessions:
    """Measures histories while a trace is read, as their total grows with the square of the turns.

    They are built only at the end, once they are known to be wanted and to fit.
    """

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._sessions: dict[str, _Session] = defaultdict(_Session)
        self._later_turns = self._repeating_turns = 0
        self.history_blocks = self.longest_prompt_tokens = 0

    @property
    def accumulate(self) -> bool:
        """Whether lines list only new tokens, as far as those so far show."""
        if self._turns is Turns.AUTO:
            return 2 * self._repeating_turns <= self._later_turns
        return self._turns is Turns.NEW_TOKENS

    def add(self, index: int, entry: Entry, request: Request) -> None:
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

    def prepend_histories(self, requests: list[Request], text: _Text) -> None:
        for session in self._sessions.values():
            for (index, reply_tokens), (later, _) in itertools.pairwise(session.turns):
                turn, next_turn = requests[index], requests[later]
                reply = turn.reply or text.unique(reply_tokens)
                requests[index] = turn._replace(blurred_tokens=0)
                requests[later] = next_turn._replace(
                    prompt=[*turn.prompt, *reply, *next_turn.prompt]
                )
