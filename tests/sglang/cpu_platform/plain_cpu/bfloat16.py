"""Triton's interpreter holds bfloat16 as its bits, and computes on those as if they were integers.

Here it computes in float32, and rounds the result to the nearest bfloat16, as a GPU does.
"""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle


def apply():
    for name in ("unary_op", "binary_op", "create_fma"):
        setattr(InterpreterBuilder, name, _in_float32(getattr(InterpreterBuilder, name)))
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
    reduce = ReduceOps.apply_impl

    def cast_through_float32(self, source, target):
        if target.scalar.is_bf16():
            return _narrow(cast(self, _widen(source), tl.float32))
        return cast(self, _widen(source), target)

    def reduce_in_float32(self, inputs):
        if not inputs[0].dtype.is_bf16():
            return reduce(self, inputs)
        (only,) = inputs
        return reduce(self, (only.to(tl.float32),)).to(tl.bfloat16)

    InterpreterBuilder.cast_impl = cast_through_float32
    InterpreterBuilder.create_dot = lambda self, *operands: dot(self, *map(_widen, operands))
    ReduceOps.apply_impl = reduce_in_float32


def _in_float32(operate):
    def widen_operate_and_narrow(self, first, *rest):
        if not _is_bfloat16(first):
            return operate(self, first, *rest)
        result = operate(self, _widen(first), *map(_widen, rest))
        return result if result.data.dtype == bool else _narrow(result)

    return widen_operate_and_narrow


def _is_bfloat16(value):
    """A comparison's result keeps the type of its operands, so the array's own is checked too."""
    is_16_bits = isinstance(value, TensorHandle) and value.data.dtype == np.uint16
    return is_16_bits and value.dtype.scalar.is_bf16()


def _widen(value):
    if not _is_bfloat16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(value):
    bits = value.data.view(np.uint32)
    ties_to_even = 0x7FFF + (bits >> 16 & 1)
    return TensorHandle(((bits + ties_to_even) >> 16).astype(np.uint16), tl.bfloat16)
