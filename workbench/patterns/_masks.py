"""Making and checking a mask on a bare tensor."""

import torch
from torch import Tensor

from workbench._errors import InputError, warn
from workbench.patterns import _kernels
from workbench.patterns._nm import NM
from workbench.patterns._parse import Spelling, parse_pattern
from workbench.patterns._protocol import Pattern
from workbench.patterns._stack import as_stack

_WORTH_COMPILING = 2**20  # scores; torch takes a tenth of a second on this many
_EXACT_IN_FP32 = (torch.float32, torch.float16, torch.bfloat16)


def make_mask(
    scores: Tensor,
    pattern: Spelling = "2:4",
    sparsity: float | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """A bool mask of `scores`' shape, in which the highest scores stay.

    scores: (reduction,), (outputs, reduction), or (outputs, reduction, *kernel) as in a
    convolution. To prune by magnitude, pass `weight.abs()`.
    """
    parsed, stack = parse_pattern(pattern, sparsity, algorithm), _stack(scores)
    if stack.is_complex():
        raise InputError("complex scores have no order. Pass their magnitudes.")
    chosen = _choose(stack.byte() if stack.dtype == torch.bool else stack, parsed)
    mask = torch.empty_like(scores, dtype=torch.bool)
    as_stack(mask).copy_(chosen)
    return mask


def check_mask(tensor: Tensor, pattern: Spelling = "2:4", sparsity: float | None = None) -> bool:
    """Whether the non-zeros of a mask or a weight obey `pattern`. Shapes are as in `make_mask`.

    A pattern that takes a sparsity checks only its structure, unless it is given one to reach.
    """
    return parse_pattern(pattern, sparsity).holds(_stack(tensor) != 0)


def _choose(scores: Tensor, pattern: Pattern) -> Tensor:
    large = scores.ndim == 2 and scores.numel() >= _WORTH_COMPILING
    plain = scores.is_cpu and scores.dtype in _EXACT_IN_FP32 and type(scores) is Tensor
    if isinstance(pattern, NM) and pattern._is_greedy_2to4 and large and plain:
        if not isinstance(kernels := _kernels.load(), str):
            return kernels.greedy_mask(scores, pattern.transposable, by_sign=True)
        warn(f"choosing this mask in plain torch, which is slower, because {kernels}")
    return pattern.choose(scores)


def _stack(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.ndim == 0:
        raise InputError(f"expected a tensor with at least one dimension, not {tensor!r}.")
    return as_stack(tensor.detach())
