"""TTFT of a repeated prompt on real vLLM: `python -m benchmarks.serving [MODEL ...]`."""

import statistics
import sys
import tempfile
import time
from collections import defaultdict

from benchmarks.contenders import ENGINES_METHOD, KVPLUG, LMCACHE, LMCACHE_METHOD, OWN, contenders
from benchmarks.markdown import markdown_table
from benchmarks.spread import Spread
from tests.support.tiny_models import SMOLLM2, build_tiny_model
from tests.support.vllm_server import tokens

PROMPT_TOKENS = {"GDN hybrid": 3000, "SmolLM2": 1080}
WARM_UP_ROUNDS, ROUNDS = 2, 7
SETTLE_S = 0.3
HEADINGS = "model", "cache", "tokens reused", "TTFT, ms", "kvplug's TTFT / this TTFT"


def first_token(servers, name, prompt):
    """One token, timed. A connector's engine forgets first, so that the hit is the connector's."""
    time.sleep(SETTLE_S)  # LMCache does not say when its stores have ended.
    if name != OWN:
        servers[name].forget()
    return servers[name].complete(prompt, 1, logprobs=None)


def repeat(servers, prompt):
    """Each contender's answers. Their order rotates from round to round."""
    names, answers = list(servers), defaultdict(list)
    for round_number in range(WARM_UP_ROUNDS + ROUNDS):
        start = round_number % len(names)
        for name in names[start:] + names[:start]:
            answers[name].append(first_token(servers, name, prompt))
    return {name: each[WARM_UP_ROUNDS:] for name, each in answers.items()}


def measure(model):
    """The answers to a prompt that ends just past a block, then to one that ends inside it."""
    with tempfile.TemporaryDirectory() as folder:
        path = SMOLLM2 if model == "SmolLM2" else build_tiny_model("gdn", folder)
        with contenders(path, rivals={OWN: [], LMCACHE: []}) as servers:
            longer = PROMPT_TOKENS[model]
            shorter = longer - longer % servers[KVPLUG].block_tokens + 1
            prompt = tokens(longer, "repeated")
            return [repeat(servers, prompt[:length]) for length in (shorter, longer)]


# Targets: at most 1.25 times the TTFT of a hit in vLLM's own cache (or 15 ms more), and no slower
# than LMCache.
def report(models=PROMPT_TOKENS):
    rows = [
        _row(model, name, answers)
        for model in models
        for answers in measure(model)
        for name in (KVPLUG, OWN, LMCACHE)
    ]
    return f"{markdown_table(HEADINGS, rows)}\n\n{METHOD}"


def _row(model, name, answers):
    reused = statistics.mean(answer.reused for answer in answers[name])
    share = f"{reused:,.0f} of {len(answers[name][0].prompt):,}"
    ttft = f"{Spread.of(1000 * answer.seconds for answer in answers[name]):,.0f}"
    if name == KVPLUG:
        return model, name, share, ttft, ""
    pairs = zip(answers[KVPLUG], answers[name], strict=True)
    ratio = Spread.of(ours.seconds / theirs.seconds for ours, theirs in pairs)
    return "", name, share, ttft, str(ratio)


METHOD = f"""\
Three servers per model take turns for {ROUNDS} rounds, after {WARM_UP_ROUNDS} to warm up. An \
engine with a connector
has its own cache emptied before each request, so that the hit is the connector's. A model's shorter
prompt ends one token past a block, which is the best case for a cache of whole blocks.
{ENGINES_METHOD}
{LMCACHE_METHOD}
vLLM's offloading connectors also hit inside a block, but they need a GPU and were not measured."""

if __name__ == "__main__":
    print(report(sys.argv[1:] or PROMPT_TOKENS))
