"""Wanda: rank by |weight| times the norm of its input, within each output. Sun et al. 2024."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.methods import (
    Layers,
    LayerView,
    Magnitude,
    Method,
    Traits,
    demoted,
    from_rows,
    kept_count,
    rows,
    top,
)
from workbench.patterns import Unstructured


@dataclass(frozen=True)
class Wanda(Method):
    """Prunes a trained model by each weight's magnitude times the norm of its calibration inputs.

    Example:
        >>> batches = [torch.randn(32, 8)]
        >>> sparsifier = wb.sparsify(nn.Linear(8, 8), None, wb.methods.Wanda(), calibration=batches)
    """

    name = "wanda"

    def traits(self) -> Traits:
        return Traits(fixed=True, together=True, reads_grad=False)

    def setup(self, layers: Layers) -> None:
        layers.require_data("inputs")

    def for_dry_run(self) -> Method:
        return Magnitude()

    def update_all(self, layers: Layers) -> Iterable[tuple[LayerView, Any]]:
        # By magnitude, since a layer's inputs depend on how the ones before it were pruned.
        layers.allocate(self.scores)
        for layer, energy, weight in layers.inputs(lambda x: x.square().sum(1)):
            norms = energy.sqrt().repeat_interleave(layer.shape[-2], dim=0)
            worth = weight.abs() * from_rows(norms, layer.shape, channels_last=True)
            worth = demoted(worth, layer.alive)
            pattern, sparsity = layer.pattern, layer.pattern.sparsity
            if not isinstance(pattern, Unstructured):
                mask = layer.choose(worth)
            elif layer.experts:
                mask = torch.stack([_within_rows(own, sparsity) for own in worth])
            else:
                mask = _within_rows(worth, sparsity)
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
