"""A convolution as sparse GEMMs on its unfolded input.

The unfolded input has its channels last, padded to a multiple of 4, so that a 2:4 weight gives a
2:4 matrix. A product whose weight is not 2:4 along its reduction is left to torch.
"""

import functools
import itertools
import math
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from workbench.backends import rules
from workbench.backends.cuda import reuse
from workbench.backends.cuda.products import Operands, Product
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
        self._operands = cast(Operands, backend)
        self._trusted, self._training = trusted, training
        both_ways = rule == rules.HELD_BOTH_WAYS
        self._forward, self._back = both_ways or not transposed, both_ways or transposed

    def forward(self, p: ConvShape, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self._forward:
            return super().forward(p, x, weight.to(x.dtype), bias)
        return _forward(p, x, self._by(weight, p.groups, x.dtype, back=False), bias)

    def back(self, p: ConvShape, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self._back:
            return super().back(p, dy, weight.to(dy.dtype), bias)
        return _back(p, dy, self._by(weight, p.groups, dy.dtype, back=True), bias)

    def fixed(self, weight: Tensor, back: bool) -> Fixed:
        @functools.cache
        def packed(groups: int) -> list[Product]:
            matrices = map(_matrix, weight.chunk(groups))
            return [self._backend.packed_once((m.T if back else m).contiguous()) for m in matrices]

        return lambda p, x, bias: (_back if back else _forward)(p, x, packed(p.groups), bias)

    def estimate(self, dy: Tensor, draws: Tensor) -> Tensor:
        return self._backend.estimate(dy, draws)

    def drawn_gradient(self, p: ConvShape, dy: Tensor, x: Tensor, seed: Tensor) -> Tensor:
        """MVUE's weight gradient. The estimate's transpose is 2:4, and takes the weight's place."""
        groups = enumerate(zip(_by_token(p, dy), x.chunk(p.groups, 1), strict=True))
        parts = [
            self._operands.drawn_gradient(own, _unfolded(p, images), seed, group * p.outputs)
            for group, (own, images) in groups
        ]
        by_tap = _joined(parts, 0).unflatten(1, (*p.kernel, -1))
        return by_tap[..., : p.inputs].movedim(-1, 1)

    def _by(self, weight: Tensor, groups: int, dtype: torch.dtype, back: bool) -> list[Product]:
        how = dtype, self._trusted, self._training

        def prepare() -> list[Product]:
            matrices = map(_matrix, weight.chunk(groups))
            return [self._operands.prepared(m.T if back else m, *how) for m in matrices]

        return reuse.once(self._backend.gpu, weight, (self.name, groups, back, *how), prepare)

    def scratch(self, p: ConvShape, layout: Layout) -> int:
        columns = round_up(math.prod(p.kernel) * round_up(p.inputs, 4), BLOCK)
        rows, tokens = round_up(p.outputs, BLOCK), round_up(p.tokens, 8)
        padded = p.batch * p.groups * round_up(p.inputs, 4) * math.prod(_reach(p))
        # Each operand is made, and then copied to be padded or cropped.
        own = 4 * tokens * (columns + p.groups * rows) + 8 * padded + 12 * rows * columns
        return max(own, super().scratch(p, layout))


def _forward(p: ConvShape, x: Tensor, products: list[Product], bias: Tensor | None) -> Tensor:
    biases = [None] * p.groups if bias is None else bias.chunk(p.groups)
    groups = zip(products, x.chunk(p.groups, 1), biases, strict=True)
    parts = [product(_unfolded(p, own), shift) for product, own, shift in groups]
    return _joined(parts).view(p.batch, *p.output_size, -1).movedim(-1, 1)


def _back(p: ConvShape, dy: Tensor, products: list[Product], bias: Tensor | None) -> Tensor:
    groups = zip(products, _by_token(p, dy), strict=True)
    dx = _joined([_folded(p, product(own, None)) for product, own in groups])
    return (dx if bias is None else dx + bias).to(dy.dtype).movedim(-1, 1)


def _by_token(p: ConvShape, dy: Tensor) -> tuple[Tensor, ...]:
    return dy.movedim(1, -1).flatten(0, -2).chunk(p.groups, 1)


def _joined(parts: list[Tensor], axis: int = -1) -> Tensor:
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


def _matrix(weight: Tensor) -> Tensor:
    last, missing = weight.movedim(1, -1), -weight.shape[1] % 4
    return (pad(last, (0, missing)) if missing else last).flatten(1)


def _reach(p: ConvShape) -> list[int]:
    return [size + 2 * padding for size, padding in zip(p.input_size, p.padding, strict=True)]


def _unfolded(p: ConvShape, x: Tensor) -> Tensor:
    """(tokens, taps * channels)."""
    amounts = [0, -p.inputs % 4, *(n for padding in p.padding[::-1] for n in (padding, padding))]
    x = pad(x.movedim(1, -1), amounts) if any(amounts) else x.movedim(1, -1)
    for axis, span in enumerate(p.spans):
        windows = x.unfold(axis + 1, span, p.stride[axis]).narrow(axis + 1, 0, p.output_size[axis])
        x = windows[..., :: p.dilation[axis]]
    return x.movedim(len(p.kernel) + 1, -1).reshape(p.tokens, -1)


def _folded(p: ConvShape, columns: Tensor) -> Tensor:
    """The adjoint of `_unfolded`, with channels last. Overlapping windows are summed in fp32."""
    if not p.kernel:
        return columns[:, : p.inputs]
    taps = columns.view(p.batch, *p.output_size, math.prod(p.kernel), -1)[..., : p.inputs]
    sums = taps.new_zeros(p.batch, *_reach(p), p.inputs, dtype=torch.float32)
    for tap, place in zip(taps.unbind(-2), itertools.product(*map(range, p.kernel)), strict=True):
        axes = zip(place, p.dilation, p.stride, p.output_size, strict=True)
        sums[:, *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, s, n in axes)] += tap
    inner = zip(p.padding, p.input_size, strict=True)
    return sums[:, *(slice(padding, padding + size) for padding, size in inner)]
