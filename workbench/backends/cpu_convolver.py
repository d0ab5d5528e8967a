"""A convolution's three products on our CPU kernels, which never unfold the input."""

import math

import torch
from torch import Tensor

from workbench.backends.convolver import Convolver, Layout
from workbench.native.cpu import CpuKernels
from workbench.native.problem import Problem

_BYTES_PER_TAP = 8192  # a thread's masks: see kernels/cpu/image.h


class CpuConvolver(Convolver):
    name = "cpu"

    def __init__(self, kernels: CpuKernels) -> None:
        self.kernels = kernels

    def forward(self, p: Problem, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.multiply(p, x, self.pack(p, weight, False), bias, False)

    def back(self, p: Problem, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.multiply(p, dy, self.pack(p, weight, True), bias, True)

    def pack(self, p: Problem, weight: Tensor, back: bool) -> Tensor:
        if not p.kernel:
            return self.kernels.pack(weight.float().T if back else weight.float())
        return self.kernels.pack_convolution(p, self._plain(weight), back)

    def multiply(
        self, p: Problem, x: Tensor, packed: Tensor, bias: Tensor | None, back: bool
    ) -> Tensor:
        bias = None if bias is None else self._plain(bias)
        if not p.kernel:
            rows = p.inputs if back else p.outputs
            return self.kernels.product(x.float(), packed, rows, bias).to(x.dtype)
        y = self.kernels.convolve(p, self._plain(x), packed, bias, back)
        if _has_channels_last(x):
            y = self.kernels.transpose(y.flatten(2)).unflatten(1, y.shape[2:]).movedim(-1, 1)
        return y.to(x.dtype)

    def weight_gradient(self, p: Problem, dy: Tensor, x: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None and not p.kernel:
            return super().weight_gradient(p, dy, x, None)  # no faster than torch's own
        mask = None if mask is None else mask.contiguous()
        if not p.kernel:
            return self.kernels.weight_gradient(dy.float(), x.float(), mask).to(x.dtype)
        return self.kernels.convolution_weight_gradient(
            p, self._plain(dy), self._plain(x), mask
        ).to(x.dtype)

    def scratch(self, p: Problem, layout: Layout) -> int:
        packed = max(self.kernels.packed_bytes(p, back) for back in (False, True))
        each_thread = self.kernels.thread_bytes + _BYTES_PER_TAP * math.prod(p.kernel)
        reordered = 4 * math.prod(p.weight_shape) if p.kernel else 0
        as_it_lies = layout.dtype == torch.float32 and layout.contiguous
        converted = 0 if as_it_lies else 4 * p.numbers
        return packed + reordered + converted + torch.get_num_threads() * each_thread

    def _plain(self, tensor: Tensor) -> Tensor:
        if not _has_channels_last(tensor):
            return tensor.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
        pixels = tensor.movedim(1, -1).view(len(tensor), -1, tensor.shape[1])
        return self.kernels.transpose(pixels).view(tensor.shape)


def _has_channels_last(tensor: Tensor) -> bool:
    """In fp32, where our own transposition is several times as fast as torch's."""
    plain = tensor.dtype != torch.float32 or tensor.ndim < 4 or tensor.is_contiguous()
    return not plain and tensor.movedim(1, -1).is_contiguous()
