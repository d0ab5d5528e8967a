"""Wanda: rank by |weight| times the norm of its input, within each output. Sun et al. 2024."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.patterns import Unstructured
from workbench.patterns._ranking import kept_count, top
from workbench.patterns._stack import from_rows, rows
from workbench.sparsity import scores
from workbench.sparsity.calibration import products
from workbench.sparsity.engine.sparse_param import SparseParam
from workbench.sparsity.interface.layer_view import LayerView
from workbench.sparsity.interface.method import Chosen
from workbench.sparsity.methods.fixed import Fixed, Magnitude, alive, require_data


class LayerByLayer(Fixed):
    """Prunes each layer by its inputs on the calibration batches. Those depend on how the layers
    before it were pruned, so a global allocation is made beforehand, by magnitude."""

    _joint = True

    def _check(self, layers: Sequence[SparseParam]) -> None:
        require_data(self, layers, loss=False)

    def _in_rehearsal(self) -> Fixed:
        return Magnitude()


@dataclass(frozen=True)
class Wanda(LayerByLayer):
    name = "wanda"

    def _choose(self, layers: Sequence[SparseParam]) -> Chosen:
        self._allocate(layers)
        weights = {layer: layer.dense() for layer in layers}
        for layer, energy in products.in_order(weights, lambda x: x.square().sum(1)):
            view, weight = LayerView(layer), layer.layout(weights[layer])
            norms = energy.sqrt().repeat_interleave(layer.shape[-2], dim=0)
            worth = weight.abs() * from_rows(norms, layer.shape, channels_last=True)
            worth = scores.demoted(worth, alive(view))
            by_row = isinstance(layer.pattern, Unstructured)
            mask = _within_rows(worth, layer.pattern.sparsity) if by_row else view.choose(worth)
            weight.masked_fill_(~mask, 0)
            yield layer, mask


def _within_rows(worth: Tensor, sparsity: float) -> Tensor:
    """Every output keeps as many. What does not divide goes to the rows with the best next
    weight."""
    matrix = rows(worth)
    each, spare = divmod(kept_count(matrix.numel(), sparsity), len(matrix))
    mask = top(matrix, each)
    if spare:
        following = top(matrix, each + 1) & ~mask
        mask |= following & top(torch.where(following, matrix, 0).sum(1), spare)[:, None]
    return from_rows(mask, worth.shape)
