"""What kvplug costs when nothing hits: `python -m benchmarks.no_hits [--help]`."""

import argparse
import itertools
import re
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks.contenders import ENGINES_METHOD, KVPLUG, contenders
from benchmarks.markdown import markdown_table
from benchmarks.spread import Ratio
from tests.support.chat_models import add_chat_template, words
from tests.support.tiny_models import build_tiny_model

FAMILIES = {"gdn": "GDN hybrid", "dense": "tiny dense model"}
SECONDS = {"gdn": 285, "dense": 80}
REQUESTS, SYSTEM_TOKENS, QUESTION_TOKENS, REPLY_TOKENS = 3, 224, 40, 16
WARM_UP_ROUNDS, STORE_POLL_S, STORE_TIMEOUT_S = 2, 0.002, 60
PLAIN, TWIN = "no connector", "its twin"
# vLLM logs this for each step that runs the model. `vllm:iteration_tokens_total_count` will not do:
# it skips a step with no output, and a prefill step that kvplug ends early is one.
STEP = re.compile(r"Iteration\(\d+\): (\d+) context requests")
HEADINGS = (
    "model",
    "rounds",
    "throughput relative to no connector",
    "control: no connector, relative to its twin",
    "engine steps per request, with / without",
    "prefill steps per prompt, with / without",
)


class Run(NamedTuple):
    """One server's timed rounds."""

    seconds: list[float]
    prefills: list[int]
    """For each step that ran the model, the number of requests that it prefilled."""

    @property
    def requests(self):
        return REQUESTS * len(self.seconds)


def new_chats(round_name):
    return [
        [
            {"role": "system", "content": words(SYSTEM_TOKENS, f"system {round_name} {n}")},
            {"role": "user", "content": words(QUESTION_TOKENS, f"user {round_name} {n}")},
        ]
        for n in range(REQUESTS)
    ]


def timed_round(server, chats, threads):
    """Seconds to answer `chats`, sent at once, and to finish their stores."""

    def ask(messages):
        body = {"messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0}
        response = server.http.post("/v1/chat/completions", json=body | {"ignore_eos": True})
        assert response.is_success, response.text
        assert not response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    started = time.perf_counter()
    list(threads.map(ask, chats))
    # As `server.forget()`, whose polling is too coarse to time.
    while not server.http.post("/reset_prefix_cache").json()["success"]:
        assert time.perf_counter() - started < STORE_TIMEOUT_S, "the stores never ended"
        time.sleep(STORE_POLL_S)
    return time.perf_counter() - started


def compare(servers, duration_s):
    """Each server's `Run`. The rounds go through every order of the servers equally often."""
    seconds, numbers = {name: [] for name in servers}, itertools.count()
    with ThreadPoolExecutor(REQUESTS) as threads:
        for number, server in itertools.product(range(WARM_UP_ROUNDS), servers.values()):
            timed_round(server, new_chats(f"warm-up {number}"), threads)
        warm_up_steps = {name: len(_prefills(server)) for name, server in servers.items()}
        deadline = time.monotonic() + duration_s
        while time.monotonic() < deadline:
            for order in itertools.permutations(servers):
                chats = new_chats(next(numbers))
                for name in order:
                    seconds[name].append(timed_round(servers[name], chats, threads))
    return {
        name: Run(seconds[name], _prefills(server)[warm_up_steps[name] :])
        for name, server in servers.items()
    }


def measure(family, duration_s):
    with tempfile.TemporaryDirectory() as folder:
        model = add_chat_template(build_tiny_model(family, folder))
        rivals = {PLAIN: [], TWIN: []}
        with contenders(model, "--enable-logging-iteration-details", rivals=rivals) as servers:
            return compare(servers, duration_s)


def report(seconds=SECONDS):
    rows = [_row(family, measure(family, each)) for family, each in seconds.items() if each]
    paragraphs = [textwrap.fill(text, 100) for text in METHOD.split("\n\n")]
    return "\n\n".join([markdown_table(HEADINGS, rows), *paragraphs])


def _prefills(server):
    return [int(requests) for requests in STEP.findall(server.log)]


def _row(family, runs):
    ours, plain, twin = runs[KVPLUG], runs[PLAIN], runs[TWIN]
    baseline = [(a + b) / 2 for a, b in zip(plain.seconds, twin.seconds, strict=True)]
    without = Run(plain.seconds + twin.seconds, plain.prefills + twin.prefills)
    return (
        FAMILIES[family],
        str(len(ours.seconds)),
        f"{Ratio.of(baseline, ours.seconds)}",
        f"{Ratio.of(twin.seconds, plain.seconds)}",
        " / ".join(f"{len(run.prefills) / run.requests:.2f}" for run in (ours, without)),
        " / ".join(f"{sum(run.prefills) / run.requests:.2f}" for run in (ours, without)),
    )


METHOD = f"""\
Target: at least 0.97. A ratio is of total times, with its 95% confidence interval (a bootstrap over
the rounds). The control compares two identical servers with no connector. Its interval should
include 1; if not, server processes differ by that much on their own, and so may kvplug's.

In a round, each of the three servers in turn answers the same {REQUESTS} concurrent requests to
`/v1/chat/completions`, and the rounds go through every order of the servers. Each request has a new
system prompt of {SYSTEM_TOKENS} tokens, a question of {QUESTION_TOKENS} and a reply of
{REPLY_TOKENS}. Requests this short magnify any fixed cost per request.
The time includes waiting for the last store to end. kvplug is compared with the mean of the other
two servers. Steps are those that run the model, from `--enable-logging-iteration-details`;
concurrent requests share them. The last column counts the steps that one prompt's prefill is split
into. {ENGINES_METHOD}"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for family, default in SECONDS.items():
        text = f"seconds of rounds on the {FAMILIES[family]}; 0 leaves it out"
        parser.add_argument(f"--{family}", type=float, default=default, metavar="S", help=text)
    print(report(vars(parser.parse_args())))
