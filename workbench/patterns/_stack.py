"""Views of a weight's matrices.

A stack is (outputs, reduction), or (groups, *positions, outputs, reduction) as for a convolution.
Each group has outputs of its own, and the positions of a kernel share theirs.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

_PIECES, _LEAST_PIECE = 16, 2**16
LONGEST = 2**16  # of a side of a group or a block
BULK = 2**22  # scores; where each operator costs a launch, no piece is smaller


def as_stack(weight: Tensor) -> Tensor:
    """A view of (reduction,), (outputs, reduction) or (outputs, reduction, *kernel)."""
    if weight.ndim <= 2:
        return weight if weight.ndim == 2 else weight[None]
    return weight.movedim((0, 1), (-2, -1))[None]


def rows(stack: Tensor, channels_last: bool = False) -> Tensor:
    """A layer's tensor as one matrix, with a row for each output.

    Args:
        stack: (outputs, reduction), or a convolution's (groups, *kernel, outputs, channels).
        channels_last: A row runs over the channels last, and not first as the weight does.

    Example:
        >>> wb.methods.rows(torch.ones(1, 3, 3, 16, 8)).shape
        torch.Size([16, 72])
    """
    return _by_output(stack, channels_last).flatten(0, 1).flatten(1) if stack.ndim > 2 else stack


def from_rows(matrix: Tensor, shape: torch.Size, channels_last: bool = False) -> Tensor:
    """The inverse of `rows`.

    Args:
        matrix: One row for each output.
        shape: The layer's.
        channels_last: As for `rows`.

    Example:
        >>> wb.methods.from_rows(torch.ones(16, 72), torch.Size([1, 3, 3, 16, 8])).shape
        torch.Size([1, 3, 3, 16, 8])
    """
    if len(shape) == 2:
        return matrix
    ordered = matrix.reshape(_by_output(torch.empty(shape, device="meta"), channels_last).shape)
    return ordered.movedim(1, -2) if channels_last else ordered.movedim((1, 2), (-2, -1))


def _by_output(stack: Tensor, channels_last: bool) -> Tensor:
    return stack.movedim(-2, 1) if channels_last else stack.movedim((-2, -1), (1, 2))


def tiles(stack: Tensor, height: int, width: int, padding: float) -> Tensor:
    """(..., outputs, reduction) as (..., tile row, tile column, height, width).

    Args:
        stack: A layer's tensor.
        height: The outputs of a tile: 1 for the groups of N:M.
        width: Its entries along the reduction axis.
        padding: The value that fills up a ragged tile.

    Example:
        >>> wb.methods.tiles(torch.ones(8, 10), 1, 4, 0).shape
        torch.Size([8, 3, 1, 4])
    """
    outputs, reduction = stack.shape[-2:]
    if outputs % height or reduction % width:
        stack = pad(stack, (0, -reduction % width, 0, -outputs % height), value=padding)
    down, across = stack.shape[-2] // height, stack.shape[-1] // width
    return stack.reshape(*stack.shape[:-2], down, height, across, width).transpose(-3, -2)


def from_tiles(tiled: Tensor, shape: torch.Size) -> Tensor:
    """The inverse of `tiles`.

    Args:
        tiled: (..., tile row, tile column, height, width).
        shape: The layer's.

    Example:
        >>> wb.methods.from_tiles(torch.ones(8, 3, 1, 4), torch.Size([8, 10])).shape
        torch.Size([8, 10])
    """
    stack = tiled.transpose(-3, -2).flatten(-4, -3).flatten(-2)
    return stack[..., : shape[-2], : shape[-1]].contiguous()


def in_pieces(
    choose: Callable[[Tensor], Tensor], scores: Tensor, height: int, width: int, bulk: bool
) -> Tensor:
    """`choose` on a few tiles at a time, since a sort takes several times its input's memory."""
    least = BULK if bulk else _LEAST_PIECE
    if torch.compiler.is_compiling() or (pieces := scores.numel() // least) < 2:
        return choose(scores)
    down, across = -(-scores.shape[-2] // height), -(-scores.shape[-1] // width)
    axis, count, unit = (-2, down, height) if down >= min(across, _PIECES) else (-1, across, width)
    size = unit * -(-count // min(pieces, _PIECES))
    return torch.cat([choose(piece) for piece in scores.split(size, axis)], axis)
