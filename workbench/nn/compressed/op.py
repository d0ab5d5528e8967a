"""A compressed product with its autograd: directly, or as torch operators when it is traced."""

import weakref
from typing import Any, Protocol

import torch
from torch import Tensor

from workbench._errors import InputError
from workbench._internals.torch import is_transformed
from workbench.backends.layer_kernels import bias_gradient
from workbench.nn.compressed import products
from workbench.nn.compressed.products import Gradients
from workbench.nn.compressed.structure import Structure, index_bytes
from workbench.nn.modes import computed_in, is_exported, is_traced


class Listener(Protocol):
    def hear(self, where: Structure, dy: Tensor, x: Tensor, dvalues: Tensor) -> None:
        """Is told of every layer's backward pass, from which a dense gradient can be made."""


listeners = weakref.WeakSet[Listener]()


def compressed_linear(
    x: Tensor, values: Tensor, bias: Tensor | None, where: Structure, backend: str
) -> Tensor:
    """x: (tokens, in_features)."""
    if (dtype := computed_in(x)) != x.dtype:
        x = x.to(dtype)
    _require_fit(x, values, bias, where, computed_in(values))
    if is_traced(x, values) or x.is_meta:
        if is_exported():
            return _gathered(x, values, bias, where)
        return _product(x, values, bias, *where, backend)
    if is_transformed() or not x.numel():
        return _gathered(x, values, bias, where)
    trains = x.requires_grad or values.requires_grad or (bias is not None and bias.requires_grad)
    if trains and torch.is_grad_enabled():
        return _Product.apply(x, values, bias, where, backend)
    return products.product(x, values, bias, where, backend)


def _require_fit(
    x: Tensor, values: Tensor, bias: Tensor | None, where: Structure, dtype: torch.dtype
) -> None:
    offsets, indices, columns = where
    if x.shape[1] != columns:
        raise InputError(f"a CompressedLinear of {columns} inputs was given {x.shape[1]}.")
    if x.dtype != dtype or x.device != values.device:
        raise InputError(
            f"a CompressedLinear in {dtype} on {values.device} was given {x.dtype} on {x.device}."
        )
    if not (
        values.ndim == offsets.ndim == 1
        and indices.shape == (values.shape[0], index_bytes(columns))
        and (offsets.dtype, indices.dtype) == (torch.int32, torch.uint8)
        and offsets.is_contiguous()
        and indices.is_contiguous()
        and offsets.device == indices.device == x.device
        and (bias is None or (bias.shape, bias.device) == ((offsets.shape[0] - 1,), x.device))
    ):
        raise InputError(
            "the weight, bias, offsets and columns of a CompressedLinear do not match."
        )


def _gathered(x: Tensor, values: Tensor, bias: Tensor | None, where: Structure) -> Tensor:
    """No size here depends on a tensor's values. A spare entry joins the last row, as a zero."""
    offsets, indices, _ = where
    outputs, room = offsets.shape[0] - 1, values.shape[0]
    starts = offsets[1:-1].long()
    marks = starts.new_zeros(room + 1).scatter_add(0, starts, torch.ones_like(starts))
    columns = indices[:, 0].long()
    for byte in range(1, indices.shape[1]):
        columns = columns + indices[:, byte].long() * 256**byte
    values = values.where(torch.arange(room, device=values.device) < offsets[-1], 0)
    return products.by_gathering(x, values, bias, marks.cumsum(0)[:room], columns, outputs)


def _gradients(
    dy: Tensor,
    x: Tensor | None,
    values: Tensor,
    where: Structure,
    backend: str,
    of_input: bool,
    of_bias: bool = False,
) -> Gradients:
    if x is None and not of_input:
        own = Gradients()
    elif torch.is_grad_enabled():
        own = _differentiable_gradients(dy, x, values, where)
    else:
        own = products.gradients(dy, x, values, where, backend, of_input, of_bias)
    if x is not None and own.dvalues is not None:
        for listener in listeners:
            listener.hear(where, dy, x, own.dvalues)
    return own._replace(dbias=bias_gradient(dy)) if of_bias and own.dbias is None else own


def _differentiable_gradients(
    dy: Tensor, x: Tensor | None, values: Tensor, where: Structure
) -> Gradients:
    rows, columns = where.entry_rows().long(), where.entry_columns().long()
    dx = products.by_gathering(dy, values, None, columns, rows, where.columns)
    if x is None:
        return Gradients(dx)
    dvalues = (dy[:, rows] * x[:, columns]).sum(0).to(values.dtype)
    return Gradients(dx, torch.nn.functional.pad(dvalues, (0, len(values) - len(rows))))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, values, bias, ctx.where, ctx.backend = inputs
        ctx.save_for_backward(x if values.requires_grad else None, values)
        return products.product(x, values, bias, ctx.where, ctx.backend)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, values), (of_input, _, of_bias) = ctx.saved_tensors, ctx.needs_input_grad[:3]
        own = _gradients(grads[0], x, values, ctx.where, ctx.backend, of_input, of_bias)
        return *own, None, None


@torch.library.custom_op("workbench::compressed_product", mutates_args=())
def _product(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    indices: Tensor,
    columns: int,
    backend: str,
) -> Tensor:
    where = Structure(offsets, indices, columns)
    _require_fit(x, values, bias, where, x.dtype)  # a traced program may be given other tensors
    if not x.numel():
        return x.new_empty(0, where.shape[0])
    return products.product(x, values, bias, where, backend)


@torch.library.custom_op("workbench::compressed_gradients", mutates_args=())
def _traced_gradients(
    dy: Tensor,
    x: Tensor,
    values: Tensor,
    offsets: Tensor,
    indices: Tensor,
    backend: str,
    wanted: list[bool],
) -> tuple[Tensor, Tensor]:
    where = Structure(offsets, indices, x.shape[1])
    _require_fit(x, values, None, where, dy.dtype)
    if (dy.shape, dy.device) != ((len(x), where.shape[0]), x.device):
        raise InputError("compressed_gradients needs matching shapes and devices.")
    if not x.numel():
        return tuple(own.zero_() for own in _blanks(x, values, wanted))  # type: ignore[return-value]
    with torch.no_grad():
        dx, dvalues, _ = _gradients(dy, x if wanted[1] else None, values, where, backend, wanted[0])
    return x.new_empty(0) if dx is None else dx, values.new_empty(0) if dvalues is None else dvalues


def _blanks(x: Tensor, values: Tensor, wanted: list[bool]) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape if wanted[0] else 0), values.new_empty(len(values) * wanted[1])


@_product.register_fake
def _(x: Tensor, values: Tensor, bias: Tensor | None, offsets: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape[0], offsets.shape[0] - 1)


@_traced_gradients.register_fake
def _(dy: Tensor, x: Tensor, values: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _blanks(x, values, rest[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, values, _, offsets, indices, _, ctx.backend = inputs
    ctx.save_for_backward(x, values, offsets, indices)


def _backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    *wanted, of_bias = ctx.needs_input_grad[:3]
    both = _traced_gradients(dy, *ctx.saved_tensors, ctx.backend, wanted)
    asked = (own if want else None for own, want in zip(both, wanted, strict=True))
    return *asked, bias_gradient(dy) if of_bias else None, None, None, None, None


_product.register_autograd(_backward, setup_context=_save)
