"""The element-wise work around an optimizer step, on flat arrays. An optional one may be None."""

import triton
import triton.language as tl

from workbench.backends.triton.step_numbers import Block, bits, masked, rounded, widened


@triton.jit
def _span(size: int, SPAN: tl.constexpr) -> tl.tuple:
    at = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    return at, at < size


@triton.jit
def apply_mask(
    values: Block, mask: Block, copy: Block, out: Block, size: int, SPAN: tl.constexpr
) -> None:
    at, inside = _span(size, SPAN)
    dense = tl.load(values + at, inside)
    if copy is not None:
        tl.store(copy + at, dense, inside)
    tl.store(out + at, masked(dense, tl.load(mask + at, inside) != 0), inside)


@triton.jit
def restore(
    weight: Block,
    latent: Block,
    mask: Block,
    written: Block,
    grad: Block,
    decay: float,
    IN_LATENT: tl.constexpr,
    size: int,
    SPAN: tl.constexpr,
) -> None:
    """Takes either `mask` or `written`, and `grad` only with the first."""
    at, inside = _span(size, SPAN)
    now, behind = tl.load(weight + at, inside), tl.load(latent + at, inside)
    if written is None:
        keep = tl.load(mask + at, inside) != 0
        hidden = ~keep & (widened(now) == 0)
    else:
        hidden = widened(now) == widened(tl.load(written + at, inside))
    dense = tl.where(hidden, behind, now)
    if IN_LATENT:
        tl.store(latent + at, dense, inside & (bits(dense) != bits(behind)))
    else:
        tl.store(weight + at, dense, inside)
    if grad is not None:
        pull = masked(rounded(widened(dense) * decay, dense.dtype), ~keep)
        total = widened(tl.load(grad + at, inside)) + widened(pull)
        tl.store(grad + at, rounded(total, dense.dtype), inside)
