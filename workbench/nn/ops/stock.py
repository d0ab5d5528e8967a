"""A layer's product on stock torch, and which operands stock torch takes."""

import torch
from torch import Tensor, nn

from workbench.nn.arguments import OpArgs
from workbench.nn.modes import autocast, computed_in


def stock_product(x: Tensor, weight: Tensor, bias: Tensor | None, args: OpArgs) -> Tensor:
    if weight.ndim == 2:
        return nn.functional.linear(x, weight, bias)
    x, args = (x, args) if args.pads_plainly else padded(x, args)
    bias = autocast(bias)  # on a CPU, autocast skips this operator
    return torch.convolution(autocast(x), autocast(weight), bias, *args.for_torch())


def padded(x: Tensor, args: OpArgs) -> tuple[Tensor, OpArgs]:
    """Pads first, as a stock layer does where its padding is not plain."""
    amounts = [n for pair in zip(args.before[::-1], args.after[::-1], strict=True) for n in pair]
    x = nn.functional.pad(x, amounts, args.padding_mode.replace("zeros", "constant"))
    none = (0,) * len(args.before)
    return x, args._replace(before=none, after=none)


def fits_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether `torch.nn.functional.linear` would take these, as plain tensors."""
    if not isinstance(x, Tensor) or x.is_nested or x.layout != torch.strided:
        return False
    if x.ndim == 0 or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        return False
    kind = computed_in(x), x.device
    return (computed_in(weight), weight.device) == kind and (
        bias is None
        or (bias.shape == weight.shape[:1] and (computed_in(bias), bias.device) == kind)
    )


def fits(x: Tensor, weight: Tensor, bias: Tensor | None, args: OpArgs, wide: bool = False) -> bool:
    """Whether `stock_product` would, and none is empty. A `wide` weight is not cast yet."""
    if not isinstance(x, Tensor):
        return False
    for t in (x, weight) if bias is None else (x, weight, bias):
        if t.is_nested or t.layout != torch.strided or t.numel() == 0 or t.device != x.device:
            return False
        if computed_in(t) != computed_in(x) and not (wide and t is weight):
            return False
    geometry = args.stride, args.dilation, args.before, args.after, args.output_padding
    if x.ndim != weight.ndim or any(len(values) != weight.ndim - 2 for values in geometry):
        return False
    if args.groups < 1 or weight.shape[0] % args.groups:
        return False
    for axis, (stride, dilation, before, after, extra) in enumerate(zip(*geometry, strict=True)):
        if min(stride, dilation) < 1 or min(before, after, extra) < 0:
            return False
        most = {"reflect": x.shape[2 + axis] - 1, "circular": x.shape[2 + axis]}
        padding = max(before, after)
        if extra >= max(stride, dilation) or padding > most.get(args.padding_mode, padding):
            return False
    given, made = args.ends(args.conv_shape(x.shape, weight.shape))
    has_bias = bias is None or bias.shape == (made[1],)
    return given[1] == x.shape[1] and has_bias and all(size > 0 for size in made)
