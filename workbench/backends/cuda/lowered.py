"""A convolution as sparse GEMMs on its unfolded input.

The unfolded input has its channels last, padded to a multiple of 4, so that a 2:4 weight gives a
2:4 matrix. A product whose weight is not 2:4 along its reduction is left to torch.
"""

import functools
import itertools
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from workbench.backends import rules
from workbench.backends.cuda import reuse
from workbench.backends.cuda.products import Product
from workbench.backends.cuda.tensor_cores import TensorCoreBackend
from workbench.backends.layer_kernels import Fixed, LayerKernels, Layout
from workbench.native.conv_shape import ConvShape
from workbench.native.cuda import BLOCK, round_up


class Lowered(LayerKernels):
    """`trusted`: the layer's weight is known to be 2:4, so no product need wait for a check."""

    takes_fp32 = False
    serves_again = False
    casts_weight = True  # as it packs

    def __init__(
        self, backend: TensorCoreBackend, rule: str, transposed: bool, trusted: bool, training: bool
    ) -> None:
        self.name, self._backend = backend.name, backend
        self._trusted, self._training = trusted, training
        both_ways = rule == rules.HELD_BOTH_WAYS
        self._forward, self._back = both_ways or not transposed, both_ways or transposed

    def forward(self, shape: ConvShape, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self._forward:
            return super().forward(shape, x, weight.to(x.dtype), bias)
        return _forward(shape, x, self._by(weight, shape.groups, x.dtype, back=False), bias)

    def back(self, shape: ConvShape, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self._back:
            return super().back(shape, dy, weight.to(dy.dtype), bias)
        return _back(shape, dy, self._by(weight, shape.groups, dy.dtype, back=True), bias)

    def fixed(self, weight: Tensor, back: bool) -> Fixed:
        @functools.cache
        def packed(groups: int) -> list[Product]:
            matrices = map(_matrix, weight.chunk(groups))
            return [self._backend.packed_once((m.T if back else m).contiguous()) for m in matrices]

        product = _back if back else _forward
        return lambda shape, x, bias: product(shape, x, packed(shape.groups), bias)

    def estimate(self, dy: Tensor, draws: Tensor) -> Tensor:
        return self._backend.estimate(dy, draws)

    def drawn_gradient(self, shape: ConvShape, dy: Tensor, x: Tensor, seed: Tensor) -> Tensor:
        """MVUE's weight gradient. The estimate's transpose is 2:4, and takes the weight's place."""
        groups = enumerate(zip(_by_token(shape, dy), x.chunk(shape.groups, 1), strict=True))
        drawn = self._backend.drawn_gradient
        parts = [
            drawn(own, _unfolded(shape, images), seed, group * shape.outputs)
            for group, (own, images) in groups
        ]
        by_tap = _joined(parts, 0).unflatten(1, (*shape.kernel, -1))
        return by_tap[..., : shape.inputs].movedim(-1, 1)

    def _by(self, weight: Tensor, groups: int, dtype: torch.dtype, back: bool) -> list[Product]:
        how = dtype, self._trusted, self._training

        def prepare() -> list[Product]:
            matrices = map(_matrix, weight.chunk(groups))
            return [self._backend.prepared(m.T if back else m, *how) for m in matrices]

        return reuse.once(self._backend.gpu, weight, (self.name, groups, back, *how), prepare)

    def scratch(self, shape: ConvShape, layout: Layout) -> int:
        channels = round_up(shape.inputs, 4)
        columns = round_up(math.prod(shape.kernel) * channels, BLOCK)
        rows, tokens = round_up(shape.outputs, BLOCK), round_up(shape.tokens, 8)
        padded = shape.batch * shape.groups * channels * math.prod(shape.padded_size)
        # Each operand is made, and then copied to be padded or cropped.
        own = 4 * tokens * (columns + shape.groups * rows) + 8 * padded + 12 * rows * columns
        return max(own, super().scratch(shape, layout))


def _forward(shape: ConvShape, x: Tensor, products: list[Product], bias: Tensor | None) -> Tensor:
    biases = [None] * shape.groups if bias is None else bias.chunk(shape.groups)
    groups = zip(products, x.chunk(shape.groups, 1), biases, strict=True)
    parts = [product(_unfolded(shape, own), shift) for product, own, shift in groups]
    return _joined(parts).view(shape.batch, *shape.output_size, -1).movedim(-1, 1)


def _back(shape: ConvShape, dy: Tensor, products: list[Product], bias: Tensor | None) -> Tensor:
    groups = zip(products, _by_token(shape, dy), strict=True)
    dx = _joined([_folded(shape, product(own, None)) for product, own in groups])
    return (dx if bias is None else dx + bias).to(dy.dtype).movedim(-1, 1)


def _by_token(shape: ConvShape, dy: Tensor) -> tuple[Tensor, ...]:
    return dy.movedim(1, -1).flatten(0, -2).chunk(shape.groups, 1)


def _joined(parts: list[Tensor], axis: int = -1) -> Tensor:
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


def _matrix(weight: Tensor) -> Tensor:
    last, missing = weight.movedim(1, -1), -weight.shape[1] % 4
    return (pad(last, (0, missing)) if missing else last).flatten(1)


def _unfolded(shape: ConvShape, x: Tensor) -> Tensor:
    """(tokens, taps * channels)."""
    amounts = [0, -shape.inputs % 4, *(n for own in shape.padding[::-1] for n in (own, own))]
    x = pad(x.movedim(1, -1), amounts) if any(amounts) else x.movedim(1, -1)
    axes = zip(shape.spans, shape.stride, shape.output_size, shape.dilation, strict=True)
    for dim, (span, stride, count, dilation) in enumerate(axes, 1):
        x = x.unfold(dim, span, stride).narrow(dim, 0, count)[..., ::dilation]
    return x.movedim(len(shape.kernel) + 1, -1).reshape(shape.tokens, -1)


def _folded(shape: ConvShape, columns: Tensor) -> Tensor:
    """The adjoint of `_unfolded`, with channels last. Overlapping windows are summed in fp32."""
    if not shape.kernel:
        return columns[:, : shape.inputs]
    taps = columns.view(shape.batch, *shape.output_size, math.prod(shape.kernel), -1)
    sums = taps.new_zeros(shape.batch, *shape.padded_size, shape.inputs, dtype=torch.float32)
    places = itertools.product(*map(range, shape.kernel))
    for tap, place in zip(taps[..., : shape.inputs].unbind(-2), places, strict=True):
        axes = zip(place, shape.dilation, shape.stride, shape.output_size, strict=True)
        sums[:, *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, s, n in axes)] += tap
    inner = zip(shape.padding, shape.input_size, strict=True)
    return sums[:, *(slice(padding, padding + size) for padding, size in inner)]
