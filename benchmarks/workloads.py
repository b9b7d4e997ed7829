"""Seeded synthetic workloads, of shapes that a conversation trace does not have."""

import itertools
import math
import random

from vllm_kvplug.models.trace import TokenRun, TraceRequest


class Workloads:
    """Each method returns about `count` requests, which share no text with any made before."""

    def __init__(self, count: int, seed: int = 0) -> None:
        self._count = count
        self._random = random.Random(seed)
        self._tokens = itertools.count()

    def system_prompts(self) -> list[TraceRequest]:
        """300 shared prompts, of Zipf popularity, each with a new question."""
        prompts = [self._text(6000) for _ in range(300)]
        weights = [1 / rank for rank in range(1, len(prompts) + 1)]
        chosen = self._random.choices(prompts, weights, k=self._count)
        return [TraceRequest([prompt, self._text(2000)]) for prompt in chosen]

    def documents(self) -> list[TraceRequest]:
        """A few questions on each long document, at random intervals."""

        def session(start):
            document = self._text(20_000)
            for _ in range(self._turns(3)):
                yield start, TraceRequest([document, self._text(1000)])
                start += self._random.expovariate(1 / 60)

        return self._interleave(session)

    def agents(self, *, rewrite: bool = False) -> list[TraceRequest]:
        """Tool loops under one system prompt. A template may `rewrite` replies in the history."""
        system = self._text(4000)

        def session(start):
            history = [system, self._text(4000)]
            for _ in range(self._turns(8)):
                prompt, reply = [*history, self._text(1500)], self._text(1500)
                yield start, TraceRequest(prompt, [reply])
                history = [*prompt, self._text(300) if rewrite else reply]
                start += self._random.lognormvariate(2.5, 1)

        return self._interleave(session)

    def steady_chats(self) -> list[TraceRequest]:
        """Six turns, nearly evenly spaced: LRU's best case, once the pool holds them all."""

        def session(start):
            prompt = [self._text(4000)]
            for _ in range(6):
                prompt = [*prompt, self._text(3000)]
                yield start, TraceRequest(prompt)
                start += self._random.uniform(25, 35)

        return self._interleave(session)

    def scans(self) -> list[TraceRequest]:
        """Shared prompts, broken by bursts of long prompts that never return."""
        return [
            request if index // 300 % 2 else TraceRequest([self._text(15_000)])
            for index, request in enumerate(self.system_prompts())
        ]

    def shifts(self) -> list[TraceRequest]:
        """One workload after another, so that what was learned goes stale."""
        phases = (self.system_prompts, self.steady_chats, self.system_prompts, self.documents)
        return [request for phase in phases for request in phase()[: self._count // len(phases)]]

    def _text(self, median_tokens: int) -> TokenRun:
        length = self._random.lognormvariate(math.log(median_tokens), 0.8)
        return next(self._tokens), min(math.ceil(length), 100_000)

    def _turns(self, mean: float) -> int:
        return 1 + int(self._random.expovariate(1 / mean))

    def _interleave(self, session) -> list[TraceRequest]:
        """Start a session in each unit of time."""
        timed, starts = [], itertools.count()
        while len(timed) < self._count:
            timed += session(next(starts))
        return [request for _, request in sorted(timed, key=lambda pair: pair[0])]
