"""A rank's share of a GDN, KDA or Mamba2 state, element by element. Shares no code with kvplug."""

import functools
import math

import numpy as np
from vllm.platforms import current_platform

from tests.support.rig.caches import LayerCache, WrongBytes

_JUNK = np.uint16(0x5DEE)


class StateCache(LayerCache):
    """An element is a digest, times a number for its place in the whole model's state.

    The conv state has a row for each recent token, so the windows of successive drafts overlap.
    """

    def __init__(self, blueprint, index, group, tp_rank, view, blocks):
        super().__init__(blueprint, index, group, tp_rank, view, blocks)
        state, (conv, ssm) = self.layer.recurrence, self._factors
        self._taps = state.kernel - 1
        rows = self._taps + self._conv_offsets - 1
        halves = self.words[:, 0, 0].view(np.uint16)
        conv_rows, rest = np.split(halves, [rows * len(conv)], axis=1)
        if blueprint.conv_layout == "DS":
            self.conv = conv_rows.reshape(blocks, -1, rows).swapaxes(1, 2)
        else:
            self.conv = conv_rows.reshape(blocks, rows, -1)
        dtype = {"bfloat16": np.uint16, "float32": np.uint32}[blueprint.state_dtype]
        self.ssm = rest.view(dtype)[:, : ssm.size].reshape(blocks, *ssm.shape)
        # Qwen3-Next is made for a bfloat16 state. The others lose bits in one.
        self._is_coarse = state.family == "gdn"

    def _draw_factors(self, blueprint, index, tp_rank):
        def share(heads):
            """A single group repeats on every rank."""
            first = tp_rank * len(heads) // blueprint.tp
            return heads[first : first + math.ceil(len(heads) / blueprint.tp)]

        *parts, ssm = map(share, _whole_factors(self.layer.recurrence, index))
        if self.layer.recurrence.family == "gdn" and current_platform.is_cpu():
            ssm = ssm.swapaxes(1, 2)  # The CPU kernels keep `[k, v]`, whatever the shape says.
        return np.concatenate([part.ravel() for part in parts]), ssm

    def write_conv(self, block, digests, count):
        rows = self._conv_rows(digests, self._taps + count - 1)
        self.conv[block] = _JUNK
        self.conv[block, : len(rows)] = rows

    def write_temporal(self, block, digest):
        self.ssm[block] = self._temporal(digest)

    def check_state(self, blocks, accepted, digests, position):
        window = self.conv[blocks[0], accepted : accepted + self._taps]
        for part, held, right in (
            ("conv", window, self._conv_rows(digests, self._taps)),
            ("ssm", self.ssm[blocks[accepted]], self._temporal(digests[-1])),
        ):
            if (held != right).any():
                raise WrongBytes(f"{self._name} has a wrong state at {position}, in its {part}")

    def _conv_rows(self, digests, count):
        recent = np.zeros(count, np.uint64)
        recent[-len(digests) :] = digests[-count:]
        return _bfloat16(_float32(recent[:, None], self._factors[0]))

    def _temporal(self, digest):
        bits = _float32(digest, self._factors[1])
        if self.ssm.dtype == np.uint16:
            return _bfloat16(bits)
        return _bfloat16(bits).astype(np.uint32) << 16 if self._is_coarse else bits


@functools.lru_cache(maxsize=16)
def _whole_factors(state, index):
    """Each conv part as `[head, dim]`, in a rank's order. Then the ssm, as `[head, dim, state]`."""
    random = np.random.default_rng(index)
    values, keys = (state.heads, state.head_dim), (state.groups, state.state_dim)
    parts = (values, keys, keys) if state.family == "mamba2" else (keys, keys, values)
    shapes = *parts, (*values, state.state_dim)
    return [random.integers(2**31, size=shape, dtype=np.uint32) * 2 + 1 for shape in shapes]


def _float32(digests, factors):
    """The bits of normal numbers, on whose rounding all processors agree."""
    bits = (digests >> np.uint64(32)).astype(np.uint32) * factors
    return bits & np.uint32(0x83FFFFFF) | np.uint32(0x3C000000)


def _bfloat16(bits):
    """Rounded to the nearest, and a tie to even."""
    return (bits + np.uint32(0x7FFF) + (bits >> 16 & 1) >> 16).astype(np.uint16)
