"""Time to first token and throughput on real vLLM: `python -m benchmarks.serving`."""

import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict

from benchmarks.contenders import KVPLUG, LMCACHE, OWN, contenders, first_token
from benchmarks.spread import Spread
from tests.support.tiny_models import SMOLLM2, build_tiny_model
from tests.support.vllm_server import tokens

RESEND_TOKENS = 3000
RESEND_ROUNDS = 7
TURNS, SYSTEM_TOKENS, QUESTION_TOKENS, REPLY_TOKENS = 8, 1000, 24, (60, 120)
MISS_ROUNDS, MISS_REQUESTS, MISS_PROMPT_TOKENS, MISS_OUTPUT_TOKENS = 9, 2, 272, 8


def in_turn(names, round_number):
    """The contenders, in an order that rotates."""
    start = round_number % len(names)
    return [*names[start:], *names[:start]]


def resend(servers, prompt):
    """Each contender's answers."""
    answers = defaultdict(list)
    for round_number in range(2 + RESEND_ROUNDS):
        for name in in_turn(list(servers), round_number):
            answers[name].append(first_token(servers, name, prompt))
    return {name: each[2:] for name, each in answers.items()}


def conversation(servers):
    """Each contender's answers to turns 2 to 8. Each continues from its own replies."""
    rng, answers = random.Random(0), defaultdict(list)
    texts = dict.fromkeys(servers, tokens(SYSTEM_TOKENS, "system"))
    for turn in range(TURNS):
        question, reply_tokens = tokens(QUESTION_TOKENS, turn), rng.randint(*REPLY_TOKENS)
        for name in in_turn(list(servers), turn):
            prompt = texts[name] + question
            answers[name].append(first_token(servers, name, prompt))
            if turn < TURNS - 1:
                texts[name] = servers[name].complete(prompt, reply_tokens).transcript
    return {name: each[1:] for name, each in answers.items()}


def throughput_with_no_hits(servers):
    """kvplug's, as a share of no connector's. Its stores are inside the time."""
    seconds = defaultdict(list)
    for round_number in range(1 + MISS_ROUNDS):
        prompts = [tokens(MISS_PROMPT_TOKENS, f"{round_number} {n}") for n in range(MISS_REQUESTS)]
        for name in in_turn([OWN, KVPLUG], round_number):
            started = time.perf_counter()
            answers = servers[name].complete_all(prompts, MISS_OUTPUT_TOKENS)
            servers[name].forget()
            seconds[name].append(time.perf_counter() - started)
            assert not any(answer.reused for answer in answers)
    return Spread.of(a / b for a, b in zip(seconds[OWN][1:], seconds[KVPLUG][1:], strict=True))


def measure_model(model, *flags):
    with contenders(model, *flags) as servers:
        prompt = tokens(RESEND_TOKENS, "resend")
        past_a_block = RESEND_TOKENS - RESEND_TOKENS % servers[KVPLUG].block_tokens + 1
        first_tokens = {
            f"resend, {past_a_block:,} tokens": resend(servers, prompt[:past_a_block]),
            f"resend, {RESEND_TOKENS:,} tokens": resend(servers, prompt),
            "next turn": conversation(servers),
        }
        return first_tokens, throughput_with_no_hits(servers)


def measure(models=("GDN hybrid", "SmolLM2")):
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            "GDN hybrid": [build_tiny_model("gdn", folder)],
            "SmolLM2": [SMOLLM2],
        }
        return {name: measure_model(*commands[name]) for name in models}


def report(*models):
    figures = measure(*models)
    lines = [
        "| model | request | cache | tokens reused | first token, ms | kvplug's time over this |",
        "|---|---|---|---|---|---|",
    ]
    for model, (first_tokens, _) in figures.items():
        for request, answers in first_tokens.items():
            lines += [_row(model, request, name, answers) for name in (KVPLUG, OWN, LMCACHE)]
    lines += ["", "| model | throughput when nothing hits, over no connector's |", "|---|---|"]
    lines += [f"| {model} | {share:.3f} |" for model, (_, share) in figures.items()]
    return "\n".join([*lines, "", METHOD])


def _row(model, request, name, answers):
    reused = statistics.mean(answer.reused for answer in answers[name])
    length = statistics.mean(len(answer.prompt) for answer in answers[name])
    milliseconds = Spread.of(1000 * answer.seconds for answer in answers[name])
    pairs = zip(answers[KVPLUG], answers[name], strict=True)
    ratio = Spread.of(ours.seconds / theirs.seconds for ours, theirs in pairs)
    case, ratio = ((model, request), "") if name == KVPLUG else (("", ""), ratio)
    cells = *case, name, f"{reused:,.0f} of {length:,.0f}", f"{milliseconds:,.0f}", str(ratio)
    return f"| {' | '.join(cells)} |"


METHOD = f"""\
Targets: on a resend, within 1.25 times vLLM's own cache (or 15 ms) and no slower than LMCache; on
the next turn, half of LMCache's time; with no hits, 0.97 of the throughput.

Three servers of each model run side by side in bf16, and take turns. A connector's engine has its
own cache emptied before each timed request. The shorter resend ends one token past a block, the
best case for a cache of whole blocks. The conversation has {TURNS} turns: a system prompt of
{SYSTEM_TOKENS:,} tokens, questions of {QUESTION_TOKENS}, and replies of {REPLY_TOKENS[0]} to
{REPLY_TOKENS[1]}; its rows are over turns 2 to {TURNS}. LMCache is `LMCacheMPConnector` with
`lmcache server`, chunks of one block, shared memory, `save_decode_cache` and `eager_prefetch`.
Throughput is over {MISS_ROUNDS} rounds of {MISS_REQUESTS} concurrent new prompts, stores included.
The other two servers are given kvplug's block as `--block-size`: without it, vLLM 0.32's CPU
platform would end a hybrid's prefill steps off its blocks.
vLLM's own offloading connectors have hits inside a block too, but they need a GPU and were not
measured."""

if __name__ == "__main__":
    print(report(sys.argv[1:]) if sys.argv[1:] else report())
