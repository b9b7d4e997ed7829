"""Multi-turn chat that overflows vLLM's own cache: `python -m benchmarks.chat [--help]`."""

import argparse
import random
import statistics
import tempfile
import textwrap
from typing import NamedTuple

from benchmarks.aiperf_client import Turn, run_chats
from benchmarks.contenders import ENGINES_METHOD, KVPLUG, LMCACHE, LMCACHE_METHOD, OWN, contenders
from benchmarks.markdown import markdown_table
from tests.support.chat_models import add_chat_template, words
from tests.support.tiny_models import build_tiny_model
from tests.support.vllm_server import tokens

CONVERSATIONS, TURNS, IN_FLIGHT = 6, 6, 2
# The later turns add about one block in all, so no alignment of the system prompt favours a cache.
SYSTEM_TOKENS, QUESTION_TOKENS, REPLY_TOKENS = 1000, (20, 60), (60, 120)
ENGINE_BLOCKS, CONTROL_BLOCKS = 32, 512
MATCH_UNITS = (16, 128)
CONTROL = "control: vLLM's own cache, large enough to evict nothing"
HEADINGS = (
    "cache",
    "mean TTFT, ms",
    "kvplug's TTFT / this TTFT",
    "prompt tokens computed per turn",
    "turns that reused more than the system prompt",
    "prompt tokens found in the engine's own cache",
    "preemptions",
)


class Run(NamedTuple):
    """One server's pass through the workload."""

    later_turns: list[Turn]
    engine_hit_rate: float
    """The share of all turns' prompt tokens that the engine's own cache supplied."""
    preemptions: int

    def mean(self, field):
        return statistics.mean(getattr(turn, field) for turn in self.later_turns)


def workload(conversations, turns):
    """For each conversation, each turn's question and the length of its reply."""
    rng = random.Random(0)

    def turn():
        return words(rng.randint(*QUESTION_TOKENS), rng.random()), rng.randint(*REPLY_TOKENS)

    return [[turn() for _ in range(turns)] for _ in range(conversations)]


def warm_up(server, block_tokens):
    """Take a connector through its first store and its first load, on an unrelated prompt."""
    for _ in range(2):
        server.complete(tokens(block_tokens + 8, "warm-up"), logprobs=None)
        server.forget()


def run(server, model, chats):
    def engine_hit_tokens():
        return server.metric("vllm:prompt_tokens_by_source_total", source="local_cache_hit")

    before = engine_hit_tokens()
    turns = run_chats(server, model, words(SYSTEM_TOKENS, "system"), chats, IN_FLIGHT)
    return Run(
        later_turns=[turn for turn in turns if turn.index > 0],
        engine_hit_rate=(engine_hit_tokens() - before) / sum(turn.prompt_tokens for turn in turns),
        preemptions=int(server.metric("vllm:num_preemptions_total")),
    )


def measure(chats, match_units):
    """Each server's `Run`, and the block size in tokens."""
    rivals = {LMCACHE: []}
    for unit in match_units:
        rivals[f"{OWN}, `--prefix-match-unit {unit}`"] = ["--prefix-match-unit", unit]
    # The last value of a repeated flag wins.
    roomy = "--num-gpu-blocks-override", CONTROL_BLOCKS
    rivals[CONTROL] = ["--prefix-match-unit", min(match_units), *roomy]
    with tempfile.TemporaryDirectory() as folder:
        model = add_chat_template(build_tiny_model("gdn", folder))
        cramped = "--num-gpu-blocks-override", ENGINE_BLOCKS
        with contenders(model, *cramped, rivals=rivals) as servers:
            runs, block_tokens = {}, servers[KVPLUG].block_tokens
            for name, server in servers.items():
                print(f"Chatting with {name}...", flush=True)
                warm_up(server, block_tokens)
                runs[name] = run(server, model, chats)
            return runs, block_tokens


# Target: on later turns, at most 0.5 of the fastest baseline's mean TTFT.
def report(conversations=CONVERSATIONS, turns=TURNS, match_units=MATCH_UNITS):
    runs, block_tokens = measure(workload(conversations, turns), match_units)
    table = markdown_table(HEADINGS, [_row(name, runs) for name in runs])
    paragraphs = [_verdict(runs), *_method(conversations, turns, block_tokens).split("\n\n")]
    return "\n\n".join([table, *(textwrap.fill(text, 100) for text in paragraphs)])


def _row(name, runs):
    run = runs[name]
    # The margin is for the template's tokens, and for a question's first tokens that match by luck.
    resumed = sum(turn.cached_tokens > SYSTEM_TOKENS + 8 for turn in run.later_turns)
    return (
        name,
        f"{run.mean('ttft_ms'):,.0f}",
        "" if name == KVPLUG else f"{runs[KVPLUG].mean('ttft_ms') / run.mean('ttft_ms'):.2f}",
        f"{run.mean('computed_tokens'):,.0f} of {run.mean('prompt_tokens'):,.0f}",
        f"{resumed} of {len(run.later_turns)}",
        f"{run.engine_hit_rate:.0%}",
        str(run.preemptions),
    )


def _verdict(runs):
    def relative_to_best_rival(field):
        rivals = (run for name, run in runs.items() if name not in (KVPLUG, CONTROL))
        return runs[KVPLUG].mean(field) / min(run.mean(field) for run in rivals)

    return (
        f"On later turns, kvplug's mean TTFT is **{relative_to_best_rival('ttft_ms'):.2f}** of the "
        "fastest baseline's. It computes "
        f"**{relative_to_best_rival('computed_tokens'):.2f}** of the prompt tokens of the baseline "
        "that computes fewest; that ratio does not depend on the machine's speed."
    )


def _method(conversations, turns, block_tokens):
    return f"""\
NVIDIA's AIPerf sends {conversations} seeded conversations of {turns} turns to
`/v1/chat/completions`, streaming, with the server's own replies in the history. They share a
system prompt of {SYSTEM_TOKENS:,} tokens; questions have {QUESTION_TOKENS[0]} to
{QUESTION_TOKENS[1]} tokens, and replies {REPLY_TOKENS[0]} to {REPLY_TOKENS[1]}. The
conversations run round-robin, with {IN_FLIGHT} requests in flight, and TTFT counts from when a
request is sent. The model is the tiny GDN hybrid. Its template drops reasoning from the history,
as Qwen's and Kimi's do, so every cache must prefill the last reply again. Token counts are the
server's. The last two columns cover all turns, and the others turns 2 to {turns}. The servers
run the workload once each, one after another.

Each engine's own cache has {ENGINE_BLOCKS} blocks, each of them one layer's state or
{block_tokens} tokens of one layer's KV, and is never reset during the run. The control has
{CONTROL_BLOCKS} blocks and the finest match unit above, and is not a baseline. It shows what
eviction costs the same cache with {ENGINE_BLOCKS} blocks. Round-robin order is the worst case
for an LRU cache. kvplug gets no vLLM flag but the connector. {ENGINES_METHOD} {LMCACHE_METHOD}"""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=CONVERSATIONS)
    parser.add_argument("--turns", type=int, default=TURNS)
    parser.add_argument("--match-units", type=int, nargs="+", default=MATCH_UNITS)
    print(report(**vars(parser.parse_args())))
