"""The `triton` back end: a Linear's three products, skipping its weight's empty blocks."""

import itertools

import torch
from torch import Tensor

from workbench._errors import BackendError
from workbench.backends import rules, triton
from workbench.backends.cuda.tensor_cores import ELEMENTS, GpuBackend
from workbench.backends.layer_kernels import Fixed, LayerKernels, Layout
from workbench.backends.operands import integers
from workbench.native.conv_shape import ConvShape
from workbench.native.cuda import round_up
from workbench.native.gpu import Gpu
from workbench.patterns import Pattern


class BlockLayerKernels(LayerKernels):
    """It finds the live tiles in the weight itself on each call, so any weight is multiplied
    rightly. `wide`: the weight is fp32 under autocast, and is rounded as it is packed."""

    name = "triton"
    takes_fp32 = False

    def __init__(self, gpu: Gpu, side: int, wide: bool) -> None:
        from workbench.backends.triton import block_products  # which imports Triton

        self._products, self._gpu, self._side = block_products, gpu, side
        self.casts_weight = wide

    def forward(self, shape: ConvShape, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.fixed(weight, back=False)(shape, x, bias)

    def back(self, shape: ConvShape, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.fixed(weight, back=True)(shape, dy, bias)

    def weight_gradient(
        self, shape: ConvShape, dy: Tensor, x: Tensor, mask: Tensor | None
    ) -> Tensor:
        """The mask decides here, and not the weight: a block that has just grown is all zero."""
        dtype = torch.float32 if self.casts_weight else x.dtype
        if mask is None:
            return super().weight_gradient(shape, dy, x, None).to(dtype)
        with self._gpu.selected():
            return self._products.sampled_gradient(dy, x, mask, self._side, dtype)

    def fixed(self, weight: Tensor, back: bool) -> Fixed:
        packed = {}

        def product(shape: ConvShape, x: Tensor, bias: Tensor | None) -> Tensor:
            with self._gpu.selected():
                if x.dtype not in packed:
                    matrix = weight.T if back else weight
                    packed[x.dtype] = self._products.pack(matrix, self._side, x.dtype)
                return self._products.multiply(x, packed[x.dtype], bias)

        return product

    def scratch(self, shape: ConvShape, layout: Layout) -> int:
        padded = round_up(shape.outputs, self._side) * round_up(shape.inputs, self._side)
        parts = self._products.parts_of_gradient(
            shape.tokens, padded // self._side**2, self._gpu.device
        )
        # The tiles, or else the partial sums and their total; and a copy of each operand.
        return 4 * (parts + 1) * padded + 2 * shape.numbers


class BlockBackend(GpuBackend):
    name = BlockLayerKernels.name
    build_id = staticmethod(triton.build_id)

    @classmethod
    def load(cls, gpu: Gpu) -> "BlockBackend":
        triton.require()
        if gpu.capability < (8, 0):
            raise BackendError(f"its kernels are for sm_80 and later, which {gpu.name} is not.")
        return cls(gpu)

    def layer_kernels_for(self, rule: str, wide: bool) -> BlockLayerKernels:
        return BlockLayerKernels(self.gpu, rules.BLOCKS.get(rule, min(rules.SIDES)), wide)

    def objection(self, weight: Tensor) -> str | None:
        return super().objection(weight) or (
            None if weight.ndim == 2 else "no block kernel for a convolution"
        )

    def misfit(self, pattern: Pattern) -> str | None:
        fits = rules.of(pattern) in rules.BLOCKS
        return None if fits else f"triton needs blocks of 32x32 or more, which {pattern} has not"

    def test_own_kernels(self) -> None:
        """Triton compiles a kernel for each dtype, and apart for sizes that are multiples of 16.
        With the larger number of tokens, the weight gradient is summed in parts."""
        for side, dtype in itertools.product(rules.SIDES, ELEMENTS):
            self.check_products(side, 8 * side, 515, dtype, dtype)
            self.check_products(side, 8 * side, 1031, dtype, torch.float32)
            self.check_products(side, 8 * side - 3, 515, dtype, torch.float32)

    def check_products(
        self, side: int, size: int, tokens: int, dtype: torch.dtype, source: torch.dtype
    ) -> None:
        """Small integers, against dense products on the CPU. Eight rows of tiles hold from none to
        seven live ones, which is more than the pipeline has stages. `source` is the weight's."""
        weight, x, dy, bias = integers(1, (size, size), (tokens, size), (tokens, size), (size,))
        tile = torch.arange(size, device="cpu") // side
        mask = tile[:, None] > (3 * tile + 2) % 8
        weight *= mask
        expected = x @ weight.T + bias, dy @ weight, dy.T @ x * mask
        shape, device = ConvShape(tokens, 1, size, size), self.gpu.device
        x, dy, bias = (t.to(device, dtype) for t in (x, dy, bias))
        ours, weight = BlockLayerKernels(self.gpu, side, source != dtype), weight.to(device, source)
        kind = f"{side}x{side}, {source} to {dtype}"
        self.require_equal(ours.forward(shape, x, weight, bias), expected[0], f"forward, {kind}")
        self.require_equal(
            ours.back(shape, dy, weight, None), expected[1], f"input gradient, {kind}"
        )
        sampled = ours.weight_gradient(shape, dy, x, mask.to(device))
        self.require_equal(sampled, expected[2], f"weight gradient, {kind}")
