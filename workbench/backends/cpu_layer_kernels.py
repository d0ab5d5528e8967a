"""A layer's three products on our CPU kernels, which never unfold an image."""

import functools
import math

import torch
from torch import Tensor

from workbench.backends.dense import has_fast_dense_product, is_amd
from workbench.backends.layer_kernels import Fixed, LayerKernels, Layout
from workbench.native.conv_shape import ConvShape
from workbench.native.cpu import CpuKernels

_BYTES_PER_TAP = 24576  # a thread's masks: see kernels/cpu/image.h
_BYTES_PER_SAMPLE = 8  # for each entry of a mask: see kernels/cpu/sampled.h
_LEAST_DENSE_TOKENS = 96
# An estimate is packed in bands of rows, small enough for malloc to reuse their memory.
_PACKED_AT_ONCE, _LEAST_BAND = 2**21, 256


class CpuLayerKernels(LayerKernels):
    name = "cpu"

    def __init__(self, kernels: CpuKernels, casts_weight: bool = False) -> None:
        self.kernels, self.casts_weight = kernels, casts_weight
        self._dtype = torch.bfloat16 if casts_weight else None  # None for the weight's own

    def forward(self, shape: ConvShape, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.multiply(shape, x, self.pack(shape, weight, False, brief=True), bias, False)

    def back(self, shape: ConvShape, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.multiply(shape, dy, self.pack(shape, weight, True, brief=True), bias, True)

    def fixed(self, weight: Tensor, back: bool) -> Fixed:
        packed: list[Tensor] = []
        dtype = self._dtype or weight.dtype
        for_one_token = functools.cache(lambda: self.kernels.pack_vector(weight.to(dtype)))

        def product(shape: ConvShape, x: Tensor, bias: Tensor | None) -> Tensor:
            if not shape.kernel and shape.batch == 1 and (vector := for_one_token()) is not None:
                return self.kernels.vector_product(x, vector, shape.outputs, bias)
            if not packed:
                packed.append(self.pack(shape, weight, back))
            return self.multiply(shape, x, packed[0], bias, back)

        return product

    def pack(self, shape: ConvShape, weight: Tensor, back: bool, brief: bool = False) -> Tensor:
        dtype = self._dtype or weight.dtype
        if not shape.kernel:
            return self.kernels.pack(weight.T if back else weight, dtype, brief)
        return self.kernels.pack_convolution(shape, self._plain(weight), back, dtype, brief)

    def multiply(
        self, shape: ConvShape, x: Tensor, packed: Tensor, bias: Tensor | None, back: bool
    ) -> Tensor:
        if not shape.kernel:
            return self.kernels.product(x, packed, shape.inputs if back else shape.outputs, bias)
        y = self.kernels.convolve(shape, self._plain(x), packed, bias, back)
        if _has_channels_last(x):
            y = self.kernels.transpose(y.flatten(2)).unflatten(1, y.shape[2:]).movedim(-1, 1)
        return y

    def weight_gradient(
        self, shape: ConvShape, dy: Tensor, x: Tensor, mask: Tensor | None
    ) -> Tensor:
        if shape.kernel:
            dy, x = self._plain(dy), self._plain(x)
            sums = self.kernels.convolution_weight_gradient(shape, dy, x, mask)
        elif mask is not None or self._beats_stock(dy, x):
            sums = self.kernels.weight_gradient(dy, x, mask)
        else:
            return super().weight_gradient(shape, dy, x, None)
        return sums if self.casts_weight else sums.to(x.dtype)

    def with_bias_gradient(
        self, shape: ConvShape, dy: Tensor, x: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if shape.kernel or (mask is None and not self._beats_stock(dy, x)):
            return super().with_bias_gradient(shape, dy, x, mask)
        dbias = dy.new_empty(shape.outputs, dtype=torch.float32)
        dweight = self.kernels.weight_gradient(dy, x, mask, dbias)
        return dweight if self.casts_weight else dweight.to(x.dtype), dbias.to(x.dtype)

    def _beats_stock(self, dy: Tensor, x: Tensor) -> bool:
        """At a whole weight gradient, with the bias's. Measured on Zen 3, Zen 4 and Skylake."""
        if dy.stride(1) != 1 or x.stride(1) != 1:
            return False
        if x.dtype == torch.float32:  # MKL is tuned for Intel's AVX-512
            vectors = self.kernels.instruction_set
            ahead = vectors == "avx2" or (vectors == "avx512" and is_amd())
        elif not has_fast_dense_product(x.dtype):
            return True
        else:
            ahead = x.dtype == torch.bfloat16 and self.kernels.has_bf16_products and is_amd()
        return ahead and x.shape[0] >= _LEAST_DENSE_TOKENS

    def estimate(self, dy: Tensor, draws: Tensor) -> Tensor:
        return self.kernels.mvue(dy.contiguous(), draws)

    def drawn_gradient(self, shape: ConvShape, dy: Tensor, x: Tensor, seed: Tensor) -> Tensor:
        dy = self.estimated(dy, seed)
        if shape.kernel:  # the patches of an image cannot be read along their tokens
            return self.weight_gradient(shape, dy, x, None)
        x, gradient = x.contiguous(), x.new_empty(shape.weight_shape)
        band = max(_LEAST_BAND, _PACKED_AT_ONCE // len(x))
        for slopes, rows in zip(dy.T.split(band), gradient.split(band), strict=True):
            self.kernels.product_by_columns(x, self.kernels.pack(slopes), rows)
        return gradient

    def scratch(self, shape: ConvShape, layout: Layout) -> int:
        weights = math.prod(shape.weight_shape)
        packed = max(self.kernels.packed_bytes(shape, back) for back in (False, True))
        each_thread = self.kernels.thread_bytes + _BYTES_PER_TAP * math.prod(shape.kernel)
        in_fp32 = 4 * weights if shape.kernel or layout.dtype != torch.float32 else 0
        copied = 0 if layout.contiguous else layout.dtype.itemsize * shape.numbers
        own = max(packed, _BYTES_PER_SAMPLE * weights) + in_fp32 + copied
        return own + torch.get_num_threads() * each_thread

    def _plain(self, tensor: Tensor) -> Tensor:
        if not _has_channels_last(tensor):
            return tensor.contiguous()
        pixels = tensor.movedim(1, -1).view(len(tensor), -1, tensor.shape[1])
        return self.kernels.transpose(pixels).view(tensor.shape)


def _has_channels_last(tensor: Tensor) -> bool:
    """In fp32, where our own transposition is several times as fast as torch's."""
    plain = tensor.dtype != torch.float32 or tensor.ndim < 4 or tensor.is_contiguous()
    return not plain and tensor.movedim(1, -1).is_contiguous()
