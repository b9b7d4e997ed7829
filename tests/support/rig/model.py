"""The simulated model: it writes and checks caches where vLLM's kernels would."""

from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64_intdigest

from tests.support.rig.blueprint import VOCABULARY
from tests.support.rig.caches import JUNK

_SPARE_TOKENS = 16
"""Steps in flight and drafts run past a request's end."""
_CONV_TOKENS = 8
"""No conv window is longer."""


class Script:
    """All that a request will compute. The reply is a function of the prompt."""

    def __init__(self, prompt, max_tokens, everywhere="", marks=()):
        """`everywhere` changes the KV of all tokens; a mark, (position, text), from there on."""
        inputs = np.array(prompt, np.uint64) + (np.arange(len(prompt), dtype=np.uint64) << 20)
        for position, text in [(0, everywhere), *marks]:
            inputs[position] ^= np.uint64(xxh3_64_intdigest(text.encode()))
        inputs = (inputs ^ inputs >> 31) * np.uint64(0x9E3779B97F4A7C15)
        prompt_digests = np.cumsum((inputs ^ inputs >> 29) * np.uint64(0xBF58476D1CE4E5B9))

        self.tokens, digests = list(prompt), [int(prompt_digests[-1])]
        for position in range(len(prompt), len(prompt) + max_tokens + _SPARE_TOKENS):
            self.tokens.append(10 + (digests[-1] >> 8) % (VOCABULARY - 10))
            word = self.tokens[-1] + (position << 20)
            word = (word ^ word >> 31) * 0x9E3779B97F4A7C15 % 2**64
            digests.append((digests[-1] + (word ^ word >> 29) * 0xBF58476D1CE4E5B9) % 2**64)
        self.digests = np.concatenate([prompt_digests, np.array(digests[1:], np.uint64)])
        """`digests[t]` stands for the tokens up to and including `t`."""


@dataclass
class Run:
    """A request as a worker knows it, from its admission until it ends or is preempted."""

    script: Script
    tables: list
    computed: int
    known: int
    """How many of its tokens exist so far."""
    drafted: int
    """How many of a draft layer's rows are final."""
    state_column: int | None = None
    accepted: int = 0
    """Drafts accepted in the last step."""
    replayed: range = range(0)
    """The last tokens of its hit, which vLLM computes again to fill a window."""
    sampled: bool = False


class Model:
    def __init__(self, caches, config, zeroes_blocks):
        self.caches = caches
        self.weights = 0
        self.checks = 0
        self.lookahead = config.num_prefill_lookahead_tokens
        # With no connector too, vLLM 0.32 serves cached blocks whose last draft rows were computed
        # for other next tokens: its block hashes do not look ahead.
        self._unsure_tokens = 0 if hasattr(config, "num_hash_lookahead_tokens") else self.lookahead
        self._state_block = config.cache_config.mamba_block_size
        self._zeroes_blocks = zeroes_blocks
        self._states = [cache for cache in caches if cache.layer.kind == "state"]
        self._attention = [cache for cache in caches if cache.layer.kind != "state"]

    def step(self, run, count, drafts, checkpoint):
        """Run `count` tokens, the last `drafts` of them guesses. Returns the tokens sampled."""
        digests = run.script.digests + np.uint64(self.weights)
        start, stop = run.computed, run.computed + count
        first_step = run.state_column is None
        # A request's first step has only padding for drafts.
        accepted = 0 if first_step else (int(digests[start]) >> 20) % (drafts + 1)
        settled = stop - drafts + accepted
        written = digests[start:stop].copy()
        written[settled - start :] *= JUNK
        sampled = run.script.tokens[run.known : settled + 1]

        tables = [np.array(table) for table in run.tables]
        run.known += len(sampled)
        drafted = min(settled, run.known - self.lookahead)
        for cache in self._attention:
            table = tables[cache.group]
            if first_step and self._zeroes_blocks:
                cache.check_rest_of_block(table, max(start, run.replayed.stop))
            if cache.layer.module:
                cache.step(run, table, digests, written, settled, bool(sampled))
            elif cache.layer.draft:
                self._draft(cache, table, digests, range(run.drafted, drafted), stop)
            else:
                first = max(start - cache.layer.window + 1, 0) if cache.layer.window else 0
                cache.check_rows(table, first, digests[first:start])
                cache.write_rows(table, start, written)
        run.drafted = max(run.drafted, drafted)
        if self._states:
            self._step_states(run, digests, written, drafts, accepted, checkpoint)
        run.computed, run.state_column = settled, run.state_column or 0
        run.sampled = bool(sampled)
        self.checks += len(self.caches)
        return sampled

    def _draft(self, cache, table, digests, final, stop):
        """A draft layer's row depends on later tokens, and is junk until they exist."""
        ahead = digests[self.lookahead :]
        cache.check_rows(table, 0, ahead[: final.start], self._unsure_tokens)
        rows = ahead[final.start : stop].copy()
        rows[len(final) :] *= JUNK
        cache.write_rows(table, final.start, rows)

    def _step_states(self, run, digests, written, drafts, accepted, checkpoint):
        """As vLLM's runner does: the state moves to the column of the step's last token."""
        size, start = self._state_block, run.computed
        stop = start + len(written)
        before = (start - 1) // size if run.state_column is None else run.state_column
        column, sure = (stop - 1) // size, stop - drafts
        boundary = (sure + accepted) // size * size
        recent = np.concatenate([digests[:start][-_CONV_TOKENS:], written])
        candidates = written[sure - 1 - start :]
        for cache in self._states:
            table = run.tables[cache.group]
            if start:
                cache.check_state(table[before:], run.accepted, digests[:start], start)
            cache.write_conv(table[column], recent, len(candidates))
            for index, digest in enumerate(candidates):
                cache.write_temporal(table[column + index], digest)
            if checkpoint:
                cache.write_state(table[column - 1], digests[:checkpoint])
            if drafts and boundary >= sure:
                cache.write_state(table[boundary // size - 1], digests[:boundary])
        # A step that ends on the boundary has just moved its state to offset 0 of its own column.
        run.state_column, run.accepted = column, 0 if boundary == (column + 1) * size else accepted
