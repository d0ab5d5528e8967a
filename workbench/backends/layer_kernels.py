"""The three products of a convolution, in stock torch. A linear layer is one with no axes.

A transposed convolution has the same three in other roles: its forward pass is `back`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.backends.dense import dense_weight_gradient
from workbench.backends.mvue import draws_for, estimate_rows
from workbench.native.conv_shape import ConvShape

_aten = torch.ops.aten
# A product by one weight, of the shape, the input and the bias.
Fixed = Callable[[ConvShape, Tensor, Tensor | None], Tensor]


class Layout(NamedTuple):
    """What is known of the tensors when scratch space is reckoned."""

    dtype: torch.dtype
    contiguous: bool

    @property
    def width(self) -> int:
        """Bytes of a number, which 16-bit ones may be widened to."""
        return max(4, self.dtype.itemsize)


class LayerKernels:
    """Also the base of each back end's own. All the tensors have the sizes that `shape` says."""

    name = "masked"
    takes_fp32 = True
    serves_again = True  # it holds nothing that is true of one call only
    casts_weight = False  # it takes an fp32 weight with bf16 inputs, and gives an fp32 gradient

    def forward(self, shape: ConvShape, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not shape.kernel:
            return torch.nn.functional.linear(x, weight, bias)
        y = _aten.convolution(x, weight, bias, *_geometry(shape))
        return y[(..., *map(slice, shape.output_size))]

    def back(self, shape: ConvShape, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not shape.kernel:
            return torch.nn.functional.linear(dy, weight.T, bias)
        return _aten.convolution(dy, weight, bias, *_geometry(shape, transposed=True))

    def weight_gradient(
        self, shape: ConvShape, dy: Tensor, x: Tensor, mask: Tensor | None
    ) -> Tensor:
        """Outside a `mask` the result may be anything."""
        if not shape.kernel:
            return dense_weight_gradient(dy, x)
        spare = [extra // step for extra, step in zip(_unreached(shape), shape.stride, strict=True)]
        if any(spare):
            dy = torch.nn.functional.pad(dy, [n for after in spare[::-1] for n in (0, after)])
        weight = x.new_empty(()).expand(shape.weight_shape)  # only its shape is read
        wanted = [False, True, False]
        return _aten.convolution_backward(dy, x, weight, None, *_geometry(shape), wanted)[1]

    def with_bias_gradient(
        self, shape: ConvShape, dy: Tensor, x: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self.weight_gradient(shape, dy, x, mask), bias_gradient(dy)

    def fixed(self, weight: Tensor, back: bool) -> Fixed:
        """`forward` or `back` by a weight that will not change, and so may be packed once."""
        product = self.back if back else self.forward
        return lambda shape, x, bias: product(shape, x, weight, bias)

    def estimate(self, dy: Tensor, draws: Tensor) -> Tensor:
        """MVUE's 2:4 estimate of dy: (tokens, features)."""
        return estimate_rows(dy, draws)

    def estimated(self, dy: Tensor, seed: Tensor) -> Tensor:
        """The same of dy: (batch, channels, *axes), with its draws made from `seed`."""
        tokens = dy.detach().movedim(1, -1)
        rows = tokens.flatten(0, -2)
        return self.estimate(rows, draws_for(rows, seed)).view(tokens.shape).movedim(-1, 1)

    def drawn_gradient(self, shape: ConvShape, dy: Tensor, x: Tensor, seed: Tensor) -> Tensor:
        """The whole weight gradient, of that estimate of dy."""
        return self.weight_gradient(shape, self.estimated(dy, seed), x, None)

    def scratch(self, shape: ConvShape, layout: Layout) -> int:
        """The most bytes that any of the three holds at once, beside its operands and result."""
        if not shape.kernel:
            return 0 if layout.dtype.itemsize > 2 else layout.width * shape.numbers
        # torch reorders every operand, and for some shapes unfolds the input.
        unfolded = shape.tokens * shape.groups * shape.inputs * math.prod(shape.kernel)
        return layout.width * (2 * shape.numbers + unfolded)


def bias_gradient(dy: Tensor) -> Tensor:
    return dy.sum([0, *range(2, dy.ndim)])


def _geometry(shape: ConvShape, transposed: bool = False) -> tuple[object, ...]:
    output_padding = _unreached(shape) if transposed else [0] * len(shape.kernel)
    return shape.stride, shape.padding, shape.dilation, transposed, output_padding, shape.groups


def _unreached(shape: ConvShape) -> list[int]:
    """How far each axis of the padded input goes on after the last output's window."""
    axes = zip(shape.padded_size, shape.output_size, shape.stride, shape.spans, strict=True)
    return [size - (count - 1) * step - span for size, count, step, span in axes]


STOCK = LayerKernels()
