"""A layer's product as torch operators, for `torch.compile`.

The back end is chosen inside the operator, out of the compiler's sight, so the first call may come
from within `torch.compile(fullgraph=True)`.
"""

from typing import Any

import torch
from torch import Tensor

from workbench import backends
from workbench._errors import InputError
from workbench.backends.cuda.tensor_cores import ELEMENTS
from workbench.backends.layer_kernels import STOCK, bias_gradient
from workbench.nn.arguments import SCHEMA, Backward, OpArgs, from_flat
from workbench.nn.dispatch.prepare import prepare
from workbench.nn.dispatch.prepared import PreparedOp, empty, memory_format
from workbench.nn.ops.stock import fits, stock_product


@torch.library.custom_op(
    "workbench::layer_product",
    mutates_args=(),
    schema=f"(Tensor x, Tensor weight, Tensor? bias, {SCHEMA}) -> Tensor",
)
def layer_product(x: Tensor, weight: Tensor, bias: Tensor | None, *flat: Any) -> Tensor:
    op = _checked(x, weight, bias, *from_flat(flat))
    return op.output(x, op.taken(weight, x), bias)


@torch.library.custom_op(
    "workbench::layer_gradients",
    mutates_args=(),
    schema=f"(Tensor dy, Tensor x, Tensor weight, {SCHEMA}) -> (Tensor, Tensor)",
)
def _layer_gradients(dy: Tensor, x: Tensor, weight: Tensor, *flat: Any) -> tuple[Tensor, Tensor]:
    backward, args = from_flat(flat)
    op = _checked(x, weight, None, backward, args)
    if (dy.shape, dy.dtype, dy.device) != (args.ends(op.shape)[1], x.dtype, x.device):
        raise InputError("layer_gradients needs matching shapes, dtypes and devices.")
    operands = dy, x, op.taken(weight, x), backward
    return (
        op.input_gradient(*operands) if backward.of_input else x.new_empty(0),
        op.weight_gradient(*operands).to(weight.dtype) if backward.of_weight else x.new_empty(0),
    )


def _checked(
    x: Tensor, weight: Tensor, bias: Tensor | None, backward: Backward, args: OpArgs
) -> PreparedOp:
    """A traced program may be run on other tensors than it was made for."""
    wide = weight.dtype == torch.float32 and x.dtype in ELEMENTS and not args.slices
    wide = wide and backends.on_tensor_cores(args.backend, weight.device)
    dtypes_fit = (wide or weight.dtype == x.dtype) and (bias is None or bias.dtype == x.dtype)
    masks_fit = all(
        t is None or (t.shape, t.dtype, t.device) == (weight.shape, torch.bool, x.device)
        for t in (backward.kept, backward.mask)
    )
    if not (dtypes_fit and masks_fit and fits(x, weight, bias, args, wide)):
        raise InputError("layer_product needs matching shapes, dtypes and devices.")
    return prepare(x, weight, args, backward, packed_once=False, choices={})


@layer_product.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, *flat: Any) -> Tensor:
    _, args = from_flat(flat)
    return empty(args.ends(args.conv_shape(x.shape, weight.shape))[1], x, memory_format(x, weight))


@_layer_gradients.register_fake
def _(dy: Tensor, x: Tensor, weight: Tensor, *flat: Any) -> tuple[Tensor, Tensor]:
    wanted, _ = from_flat(flat)
    return (
        empty(x.shape, x, memory_format(x, weight)) if wanted.of_input else x.new_empty(0),
        empty(weight.shape, weight, memory_format(weight)) if wanted.of_weight else x.new_empty(0),
    )


def gradients(
    dy: Tensor, x: Tensor, weight: Tensor, args: OpArgs, backward: Backward
) -> tuple[Tensor | None, Tensor | None]:
    """Those of x and of the weight, in a pass that is traced or is itself to be differentiated."""
    dx = dweight = None
    if not torch.is_grad_enabled():
        dx, dweight = _layer_gradients(dy, x, weight, *backward, *args.flat())
        return dx if backward.of_input else None, dweight if backward.of_weight else None
    x, weight = x.view_as(x), weight.view_as(weight).to(x.dtype)  # so that their hooks stay quiet
    if backward.of_input:
        y = stock_product(x, backward.seen_by_input(weight), None, args)
        (dx,) = torch.autograd.grad(y, x, dy, create_graph=True)
    if backward.of_weight:
        y = stock_product(x, weight, None, args)
        slopes = dy if backward.seed is None else STOCK.estimated(dy, backward.seed)
        (dweight,) = torch.autograd.grad(y, weight, slopes, create_graph=True)
    return dx, dweight


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, *flat = inputs
    backward, ctx.args = from_flat(flat)
    ctx.save_for_backward(x, weight, backward.kept, backward.mask, backward.seed)
    ctx.constants = len(flat)


def _backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    x, weight, kept, mask, seed = ctx.saved_tensors
    of_input, of_weight, of_bias = ctx.needs_input_grad[:3]
    both = gradients(dy, x, weight, ctx.args, Backward(kept, mask, seed, of_input, of_weight))
    return *both, bias_gradient(dy) if of_bias else None, *[None] * ctx.constants


layer_product.register_autograd(_backward, setup_context=_save)
