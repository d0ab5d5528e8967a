"""The three products of a convolution, in stock torch. A linear layer is one with no axes.

A transposed convolution has the same three in other roles: its forward pass is `back`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.backends.dense import dense_weight_gradient
from workbench.backends.mvue import estimate_rows
from workbench.native.conv_shape import ConvShape

_aten = torch.ops.aten
# A product by one weight, of the problem, the input and the bias.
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
    """Also the base of each back end's own. All the tensors have the shapes that `p` says."""

    name = "masked"
    takes_fp32 = True
    serves_again = True  # it holds nothing that is true of one call only
    casts_weight = False  # it takes an fp32 weight with bf16 inputs, and gives an fp32 gradient

    def forward(self, p: ConvShape, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not p.kernel:
            return torch.nn.functional.linear(x, weight, bias)
        y = _aten.convolution(x, weight, bias, *_geometry(p, False, [0] * len(p.kernel)))
        return y[(..., *map(slice, p.output_size))]

    def back(self, p: ConvShape, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not p.kernel:
            return torch.nn.functional.linear(dy, weight.T, bias)
        return _aten.convolution(dy, weight, bias, *_geometry(p, True, _unreached(p)))

    def weight_gradient(self, p: ConvShape, dy: Tensor, x: Tensor, mask: Tensor | None) -> Tensor:
        """Outside a `mask` the result may be anything."""
        if not p.kernel:
            return dense_weight_gradient(dy, x)
        if any(spare := [extra // s for extra, s in zip(_unreached(p), p.stride, strict=True)]):
            dy = torch.nn.functional.pad(dy, [n for after in spare[::-1] for n in (0, after)])
        weight = x.new_empty(()).expand(p.weight_shape)  # only its shape is read
        geometry = _geometry(p, False, [0] * len(p.kernel))
        return _aten.convolution_backward(dy, x, weight, None, *geometry, [False, True, False])[1]

    def with_bias_gradient(
        self, p: ConvShape, dy: Tensor, x: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self.weight_gradient(p, dy, x, mask), bias_gradient(dy)

    def fixed(self, weight: Tensor, back: bool) -> Fixed:
        """`forward` or `back` by a weight that will not change, and so may be packed once."""
        product = self.back if back else self.forward
        return lambda p, x, bias: product(p, x, weight, bias)

    def estimate(self, dy: Tensor, draws: Tensor) -> Tensor:
        """MVUE's 2:4 estimate of dy: (tokens, features)."""
        return estimate_rows(dy, draws)

    def estimated_gradient(self, p: ConvShape, dy: Tensor, x: Tensor) -> Tensor:
        """The whole weight gradient, of a dy that is such an estimate."""
        return self.weight_gradient(p, dy, x, None)

    def scratch(self, p: ConvShape, layout: Layout) -> int:
        """The most bytes that any of the three holds at once, beside its operands and result."""
        if not p.kernel:
            return 0 if layout.dtype.itemsize > 2 else layout.width * p.numbers
        # torch reorders every operand, and for some shapes unfolds the input.
        unfolded = p.tokens * p.groups * p.inputs * math.prod(p.kernel)
        return layout.width * (2 * p.numbers + unfolded)


def stock_gradients(p: ConvShape, dy: Tensor, x: Tensor, weight: Tensor) -> list[Tensor]:
    """Both of a convolution's, as autograd makes them, which is faster than one by one."""
    geometry = _geometry(p, False, [0] * len(p.kernel))
    return _aten.convolution_backward(dy, x, weight, None, *geometry, [True, True, False])[:2]


def bias_gradient(dy: Tensor) -> Tensor:
    return dy.sum([0, *range(2, dy.ndim)])


def _geometry(p: ConvShape, transposed: bool, output_padding: list[int]) -> tuple[object, ...]:
    return p.stride, p.padding, p.dilation, transposed, output_padding, p.groups


def _unreached(p: ConvShape) -> list[int]:
    """How far each axis of the padded input goes on after the last output's window."""
    axes = zip(p.input_size, p.padding, p.output_size, p.stride, p.spans, strict=True)
    return [size + 2 * pad - (count - 1) * step - span for size, pad, count, step, span in axes]


STOCK = LayerKernels()
