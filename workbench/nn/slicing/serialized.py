"""`serialized_matmul`: a dense product in slices, in the backward pass too."""

from typing import Any

import torch
from torch import Tensor

from workbench._internals.torch import is_transformed
from workbench.nn.arguments import COLUMNS, DISABLED, REDUCTION, ROWS
from workbench.nn.modes import autocast, computed_in, without_autocast
from workbench.nn.slicing.request import check_mode, cuts

# The sliced axis as it lies in dy @ rhs^T, and in lhs^T @ dy.
_BACKWARD_MODES = {
    ROWS: (ROWS, REDUCTION),
    REDUCTION: (COLUMNS, ROWS),
    COLUMNS: (REDUCTION, COLUMNS),
}


def serialized_matmul(
    lhs: Tensor, rhs: Tensor, mode: str, factor: int, keep_precision: bool = False
) -> Tensor:
    """Computes `lhs @ rhs` in slices of nearly equal size, in the backward pass too.

    Args:
        lhs, rhs: As in `torch.matmul`.
        mode: What is sliced: "input_channels" the rows of `lhs`, "reducing_dim" the shared
            dimension, "output_channels" the columns of `rhs`, and "disabled" nothing.
        factor: The number of slices.
        keep_precision: Keep the partial sums of 16-bit inputs in fp32, and round only the result.

    Example:
        >>> wb.nn.serialized_matmul(torch.ones(1, 6), torch.ones(6, 2), "reducing_dim", 3)
        tensor([[6., 6.]])
    """
    check_mode(mode, factor, keep_precision)
    if mode == DISABLED or not _is_well_formed(lhs, rhs):  # so that the error is torch's own
        return torch.matmul(lhs, rhs)
    if lhs.ndim == 1:
        row = serialized_matmul(lhs[None], rhs, mode, factor, keep_precision)
        return row.squeeze(-2 if rhs.ndim > 1 else -1)
    if rhs.ndim == 1:
        return serialized_matmul(lhs, rhs[:, None], mode, factor, keep_precision).squeeze(-1)
    product = _product if is_transformed() else _Serialized.apply
    return product(autocast(lhs), autocast(rhs), mode, factor, keep_precision)


def _is_well_formed(lhs: Any, rhs: Any) -> bool:
    for t in (lhs, rhs):
        if not isinstance(t, Tensor) or t.is_nested or t.layout != torch.strided or not t.ndim:
            return False
    batches = zip(reversed(lhs.shape[:-2]), reversed(rhs.shape[:-2]), strict=False)
    return (
        lhs.shape[-1] == rhs.shape[-min(2, rhs.ndim)]
        and all(a == b or a == 1 or b == 1 for a, b in batches)
        and (computed_in(lhs), lhs.device) == (computed_in(rhs), rhs.device)
    )


def _product(lhs: Tensor, rhs: Tensor, mode: str, factor: int, keep_precision: bool) -> Tensor:
    with without_autocast(lhs.device):
        if mode == REDUCTION:
            narrow = keep_precision and lhs.dtype in (torch.float16, torch.bfloat16)
            dtype = torch.float32 if narrow else lhs.dtype
            first, *rest = cuts(lhs.shape[-1], factor)
            total = lhs[..., first].to(dtype) @ rhs[..., first, :].to(dtype)
            for part in rest:
                total += lhs[..., part].to(dtype) @ rhs[..., part, :].to(dtype)
            return total.to(lhs.dtype)
        result: Any = None
        for part in cuts(lhs.shape[-2] if mode == ROWS else rhs.shape[-1], factor):
            rows, columns = (part, slice(None)) if mode == ROWS else (slice(None), part)
            piece = lhs[..., rows, :] @ rhs[..., columns]
            if result is None:
                result = piece.new_empty(*piece.shape[:-2], lhs.shape[-2], rhs.shape[-1])
            result[..., rows, columns] = piece
        return result


class _Serialized(torch.autograd.Function):
    """Saves only the operands. Plain autograd would keep each slice's fp32 copy."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        lhs, rhs, ctx.mode, ctx.factor, ctx.keep_precision = inputs
        ctx.save_for_backward(lhs, rhs)
        return _product(*inputs).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (lhs, rhs), dy, dlhs, drhs = ctx.saved_tensors, grads[0], None, None
        product = _Serialized.apply if torch.is_grad_enabled() else _product
        for_lhs, for_rhs = (
            (mode, ctx.factor, ctx.keep_precision) for mode in _BACKWARD_MODES[ctx.mode]
        )
        if ctx.needs_input_grad[0]:
            dlhs = product(dy, rhs.mH, *for_lhs).sum_to_size(lhs.shape)
        if ctx.needs_input_grad[1]:
            if rhs.ndim == 2:  # one product over the whole batch, and not one for each sample
                lhs, dy = lhs.flatten(0, -2), dy.flatten(0, -2)
            drhs = product(lhs.mH, dy, *for_rhs).sum_to_size(rhs.shape)
        return dlhs, drhs, None, None, None
