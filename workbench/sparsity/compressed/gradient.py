"""A compressed layer's dense gradient, kept as the inputs and output gradients that make it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from workbench._errors import warn
from workbench._internals.torch import backward_pass
from workbench.native.conv_shape import ConvShape
from workbench.nn.compressed.op import listeners
from workbench.nn.compressed.structure import Structure
from workbench.nn.modes import without_autocast
from workbench.patterns._ranking import summable
from workbench.sparsity.compressed.lazy import LazyMatrix
from workbench.sparsity.compressed.matrices import Sliced
from workbench.sparsity.engine import shards
from workbench.sparsity.engine.gradient import Gradient, rescaling

if TYPE_CHECKING:
    from workbench.sparsity.compressed.param import CompressedParam


class _Call(NamedTuple):
    dy: Tensor
    x: Tensor
    dvalues: Tensor


class FactoredGradient(Gradient):
    _layer: CompressedParam

    def __init__(self, layer: CompressedParam) -> None:
        super().__init__(layer)
        self._heard: dict[int, list[_Call]] = {}  # by backward pass; not all add to `.grad`
        self._calls: list[_Call] = []  # that `.grad` is the sum of

    def want(self, wanted: bool) -> None:
        super().want(wanted)
        (listeners.add if wanted else listeners.discard)(self)

    def hear(self, where: Structure, dy: Tensor, x: Tensor, dvalues: Tensor) -> None:
        # A layer that keeps nothing still has offsets.
        if where.offsets.data_ptr() == self._layer.module.offsets.data_ptr():
            copies = (own.detach().to(summable(dvalues), copy=True) for own in (dy, x, dvalues))
            self._heard.setdefault(backward_pass(), []).append(_Call(*copies))

    def before_backward(self) -> None:
        if self._calls and ((grad := self._layer.grad) is None or not grad.any()):
            self._calls = []

    def after_backward(self) -> None:
        self._calls += self._heard.pop(backward_pass(), [])

    def finish(self, grad_scale: float) -> None:
        layer, calls = self._layer, self._calls
        self.dense, self._calls, self._heard = None, [], {}
        if not self.wanted or (grad := layer.grad) is None:
            return
        if not calls:
            return warn(
                f"no backward pass made the gradient of {layer.name}, so it has no dense one."
            )
        dy, x = (torch.cat([call[part] for call in calls]) for part in range(2))
        raw = shards.averaged(torch.stack([call.dvalues for call in calls]).sum(0), layer.parameter)
        dy *= rescaling(raw, grad) / grad_scale
        if not shards.averaged(dy.sum() + x.sum() + raw.sum(), layer.parameter).isfinite():
            return
        parameter, kernels = layer.parameter, layer.space.backend.layer_kernels

        def slices(height: int) -> Iterator[Tensor]:
            for own in dy.split(height, 1):
                shape = ConvShape(len(x), 1, x.shape[1], own.shape[1])
                with without_autocast(x.device):
                    part = kernels.weight_gradient(shape, own, x, None)
                yield shards.averaged(part, parameter)

        self.dense = LazyMatrix(Sliced(layer.space, x.dtype, slices))
