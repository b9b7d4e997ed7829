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
REQUESTS = 3
WARM_UP_ROUNDS, STORE_POLL_S, STORE_TIMEOUT_S = 2, 0.002, 60
PLAIN, TWIN = "no connector", "its twin"
# vLLM logs this for each step that runs the model. `vllm:iteration_tokens_total_count` will not do:
# it skips a step with no output, and a prefill step that kvplug ends early is one.
STEP = re.compile(r"Iteration\(\d+\): (\d+) context requests")
HEADINGS = (
    "model",
    "tokens per request",
    "rounds",
    "throughput relative to no connector",
    "control: two servers with no connector",
    "engine steps per request, kvplug / no connector",
    "prefill steps per prompt, kvplug / no connector",
)


class Shape(NamedTuple):
    system_tokens: int
    question_tokens: int
    reply_tokens: int

    def __str__(self):
        system = f"{self.system_tokens} + " if self.system_tokens else ""
        return f"{system}{self.question_tokens:,} in, {self.reply_tokens} out"


USUAL, SHORT = Shape(0, 1024, 128), Shape(224, 40, 16)
SECONDS = {("gdn", USUAL): 240, ("dense", USUAL): 80, ("gdn", SHORT): 110, ("dense", SHORT): 40}


class Run(NamedTuple):
    """One server's timed rounds."""

    seconds: list[float]
    prefills: list[int]
    """For each step that ran the model, the number of requests that it prefilled."""

    @property
    def requests(self):
        return REQUESTS * len(self.seconds)


def new_chats(round_name, shape):
    sizes = {"system": shape.system_tokens, "user": shape.question_tokens}
    return [
        [
            {"role": role, "content": words(count, f"{role} {round_name} {n}")}
            for role, count in sizes.items()
            if count
        ]
        for n in range(REQUESTS)
    ]


def timed_round(server, chats, reply_tokens, threads):
    """Seconds to answer `chats`, sent at once, and to finish their stores."""

    def ask(messages):
        body = {"messages": messages, "max_tokens": reply_tokens, "temperature": 0}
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


def compare(servers, shape, duration_s):
    """Each server's `Run`. The rounds go through every order of the servers equally often."""
    seconds, numbers = {name: [] for name in servers}, itertools.count()
    with ThreadPoolExecutor(REQUESTS) as threads:
        for number, server in itertools.product(range(WARM_UP_ROUNDS), servers.values()):
            timed_round(server, new_chats(f"warm-up {number}", SHORT), SHORT.reply_tokens, threads)
        warm_up_steps = {name: len(_prefills(server)) for name, server in servers.items()}
        deadline = time.monotonic() + duration_s
        while time.monotonic() < deadline:
            for order in itertools.permutations(servers):
                chats = new_chats(next(numbers), shape)
                for name in order:
                    seconds[name].append(
                        timed_round(servers[name], chats, shape.reply_tokens, threads)
                    )
    return {
        name: Run(seconds[name], _prefills(server)[warm_up_steps[name] :])
        for name, server in servers.items()
    }


def measure(family, shape, duration_s):
    with tempfile.TemporaryDirectory() as folder:
        model = add_chat_template(build_tiny_model(family, folder))
        rivals = {PLAIN: [], TWIN: []}
        with contenders(model, "--enable-logging-iteration-details", rivals=rivals) as servers:
            return compare(servers, shape, duration_s)


# Target: at least 0.97 of the throughput with no connector.
def report(time_factor=1.0):
    rows = [_row(*case, measure(*case, time_factor * each)) for case, each in SECONDS.items()]
    paragraphs = [textwrap.fill(text, 100) for text in METHOD.split("\n\n")]
    return "\n\n".join([markdown_table(HEADINGS, rows), *paragraphs])


def _prefills(server):
    return [int(requests) for requests in STEP.findall(server.log)]


def _row(family, shape, runs):
    ours, plain, twin = runs[KVPLUG], runs[PLAIN], runs[TWIN]
    baseline = [(a + b) / 2 for a, b in zip(plain.seconds, twin.seconds, strict=True)]
    without = Run(plain.seconds + twin.seconds, plain.prefills + twin.prefills)
    return (
        FAMILIES[family],
        str(shape),
        str(len(ours.seconds)),
        f"{Ratio.of(baseline, ours.seconds)}",
        f"{Ratio.of(twin.seconds, plain.seconds)}",
        " / ".join(f"{len(run.prefills) / run.requests:.2f}" for run in (ours, without)),
        " / ".join(f"{sum(run.prefills) / run.requests:.2f}" for run in (ours, without)),
    )


METHOD = f"""\
Each ratio compares total times, with its 95% confidence interval (a bootstrap over
the rounds). The control compares two identical servers with no connector. Its interval should
include 1; if not, server processes differ by that much on their own, and so may kvplug's.

In a round, each of the three servers in turn answers the same {REQUESTS} concurrent requests to
`/v1/chat/completions`, and the rounds go through every order of the servers. The first shape is
one user message with the default lengths of `vllm bench serve`. The second is the worst case: a
very short request with a new system prompt, for which a hybrid's prefill is split twice.
The time includes waiting for the last store to end. kvplug is compared with the mean of the other
two servers. Steps are those that run the model, from `--enable-logging-iteration-details`;
concurrent requests share them. The last column counts the steps that one prompt's prefill is split
into. {ENGINES_METHOD}"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time-factor", type=float, default=1.0, help="run this much longer")
    print(report(parser.parse_args().time_factor))
