"""A chat behind vllm-router, over kvplug and over NIXL: `python -m benchmarks.hand_over`."""

import json
import operator
import tempfile
import textwrap
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from benchmarks.contenders import KVPLUG, ONE_THREAD
from benchmarks.markdown import markdown_table
from benchmarks.spread import Spread
from tests.support.chat_models import add_chat_template, words
from tests.support.clusters import peer_pools
from tests.support.forked_vllm import ForkedVllm
from tests.support.router import Router, computed_tokens, nixl_environment
from tests.support.tiny_models import build_tiny_model
from tests.support.vllm_server import connector_flags, started_together

NIXL = "NixlConnector"
FAMILY = "light-gdn"
CHATS, TURNS, SHOWN_TURNS = 3, 8, (1, 2, 4, 8)
QUESTION_TOKENS, REPLY_TOKENS = 300, 100
CASES = {"emptied between turns": True, "kept": False}
HEADINGS = (
    *("engines' own caches", "turn", "prompt tokens"),
    *("KiB moved, kvplug / NIXL", "share of NIXL's bytes"),
    *("tokens computed on prefill, kvplug / NIXL", "kvplug's TTFT, ms", "kvplug's TTFT / NIXL's"),
)


class Turn(NamedTuple):
    prompt_tokens: int
    moved_bytes: float
    computed_tokens: float
    ttft_s: float


class Pair(NamedTuple):
    prefill: ForkedVllm
    decode: ForkedVllm
    router: Router
    moved_bytes: Callable[[], float]
    """Returns the total so far."""

    def ask(self, messages, forgets):
        if forgets:
            self.prefill.forget()
            self.decode.forget()
        before, answer = self._totals(), self.router.chat(messages, 1)
        moved, prefilled, recomputed = map(operator.sub, self._totals(), before)
        assert recomputed == 1, "a hand-over that fails moves few bytes"
        return Turn(len(answer.prompt), moved, prefilled, answer.seconds)

    def _totals(self):
        return self.moved_bytes(), computed_tokens(self.prefill), computed_tokens(self.decode)


@contextmanager
def pairs(model):
    def server(flags, env=None):
        options = {"cache_bytes": 64 << 20, "max_tokens": 4096, "env": ONE_THREAD | (env or {})}
        return partial(ForkedVllm, model, *flags, **options)

    def over_nixl(role):
        config = {"kv_connector": NIXL, "kv_role": role, "kv_buffer_device": "cpu"}
        return server(["--kv-transfer-config", json.dumps(config)], nixl_environment())

    with ExitStack() as stack:
        pools = stack.enter_context(peer_pools("512MiB"))
        starts = [server(connector_flags(pool)) for pool in pools]
        starts += map(over_nixl, ["kv_producer", "kv_consumer"])
        servers = stack.enter_context(started_together(*starts))
        meters = {
            KVPLUG: lambda: sum(tier["read_bytes"] for tier in pools[1].stats().tiers.values()),
            NIXL: lambda: servers[3].metric("vllm:nixl_bytes_transferred_sum"),
        }
        yield {
            name: Pair(*both, stack.enter_context(Router(*both)), meters[name])
            for name, both in zip(meters, (servers[:2], servers[2:]), strict=True)
        }


def play(pairs, case):
    """By connector and turn, one `Turn` per chat. The connectors alternate in going first."""
    turns = defaultdict(list)
    for chat in range(CHATS):
        messages = []
        for turn in range(1, TURNS + 1):
            seed = f"{case} {chat} {turn}"
            messages.append({"role": "user", "content": words(QUESTION_TOKENS, seed)})
            for name in list(pairs)[:: 1 if (chat + turn) % 2 else -1]:
                turns[name, turn].append(pairs[name].ask(messages, CASES[case]))
            messages.append({"role": "assistant", "content": words(REPLY_TOKENS, f"re {seed}")})
    return turns


# Target: a quarter of NIXL's bytes by the eighth turn.
def report():
    with tempfile.TemporaryDirectory() as folder:
        model = add_chat_template(build_tiny_model(FAMILY, folder))
        with pairs(model) as running:
            for pair in running.values():  # NIXL shakes hands on its first request.
                pair.ask([{"role": "user", "content": words(QUESTION_TOKENS, "warm")}], False)
            played = {case: play(running, case) for case in CASES}
    rows = [
        (case if turn == 1 else "", str(turn), *_cells(turns[KVPLUG, turn], turns[NIXL, turn]))
        for case, turns in played.items()
        for turn in SHOWN_TURNS
    ]
    return f"{markdown_table(HEADINGS, rows)}\n\n{textwrap.fill(METHOD, 100)}"


def _cells(ours, theirs):
    both = list(zip(ours, theirs, strict=True))

    def side_by_side(figure):
        return " / ".join(f"{Spread.of(map(figure, turns)):,.0f}" for turns in (ours, theirs))

    return (
        f"{ours[0].prompt_tokens:,}",
        side_by_side(lambda turn: turn.moved_bytes / 1024),
        str(Spread.of(a.moved_bytes / b.moved_bytes for a, b in both)),
        side_by_side(lambda turn: turn.computed_tokens),
        f"{Spread.of(1000 * turn.ttft_s for turn in ours):,.0f}",
        str(Spread.of(a.ttft_s / b.ttft_s for a, b in both)),
    )


METHOD = f"""\
Each connector has a prefill and a decode server of a tiny GDN hybrid behind its own `vllm-router`,
and moves KV over TCP on loopback. {CHATS} chats of {TURNS} turns run one request at a time. A
question has {QUESTION_TOKENS} tokens, and is answered with one token, which gives the TTFT; the
history gets a fixed reply of {REPLY_TOKENS} tokens. Bytes are those that decode's pool read from
its peer, and NIXL's own count. Emptying the engines' caches stands for a busy fleet, where other
traffic evicts a chat between its turns. Where they are kept, NIXL too moves only the blocks that
decode lacks. Both move one state per turn, so the share falls more slowly for a model with larger
states. Each engine runs in bf16 on one thread."""

if __name__ == "__main__":
    print(report())
