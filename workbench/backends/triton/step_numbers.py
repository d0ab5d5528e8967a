"""Floats as their bits, so that a kernel ranks, copies and rounds exactly as the CPU does."""

from typing import TypeAlias

import triton
import triton.language as tl

Block: TypeAlias = tl.tensor
PADDING = tl.constexpr(1 - 2**31)  # the key beyond a ragged edge: below that of any value
TAKEN = tl.constexpr(-(2**31))


@triton.jit
def bits(x: Block) -> Block:
    """As int32, with the sign extended."""
    if x.dtype == tl.float32:
        return x.to(tl.int32, bitcast=True)
    else:
        return x.to(tl.int16, bitcast=True).to(tl.int32)


@triton.jit
def rank_key(x: Block, BY_SIGN: tl.constexpr) -> Block:
    """Sorts as torch sorts the value, or its magnitude: the two zeros tie, and so do all NaNs,
    above infinity."""
    infinity: tl.constexpr = (
        0x7F800000 if x.dtype == tl.float32 else 0x7F80 if x.dtype == tl.bfloat16 else 0x7C00
    )
    unsigned: tl.constexpr = 0x7FFFFFFF if x.dtype == tl.float32 else 0x7FFF
    key = tl.minimum(bits(x) & unsigned, infinity + 1)
    if BY_SIGN:
        key = tl.where((bits(x) < 0) & (key <= infinity), -key, key)
    return key


@triton.jit
def widened(x: Block) -> Block:
    if x.dtype == tl.bfloat16:
        return (bits(x) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def rounded(x: Block, dtype: tl.constexpr) -> Block:
    """To the nearest, ties to even. Spelt out for bf16, which Triton's interpreter truncates."""
    if dtype == tl.bfloat16:
        nearest = (bits(x) + 0x7FFF + (bits(x) >> 16 & 1)) >> 16
        return tl.where(x != x, 0x7FC0, nearest).to(tl.int16).to(dtype, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def masked(x: Block, keep: Block) -> Block:
    return tl.where(keep, x, rounded(tl.zeros(x.shape, tl.float32), x.dtype))
