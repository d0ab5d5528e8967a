"""Allocations that look at the weights. Like a user's own, each is a function of the layers and of
the sparsity that is due, and is called whenever that sparsity changes."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench._errors import require_number
from workbench.patterns._ranking import kept_count, summable, top
from workbench.sparsity.interface.layers import Layers

_MOST_SPARSITY = 0.999


@dataclass(frozen=True)
class LAMP:
    """Ranks each squared weight over the sum of its layer's squares that are at least as large.

    Every layer's largest weight scores 1, so no layer is emptied. Lee et al. 2021.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 8))
        >>> sparsifier = wb.sparsify(model, pattern="fan_in", sparsity=0.75, allocation="lamp")
    """

    def __call__(self, layers: Layers, sparsity: float) -> list[float]:
        scores = []
        for layer in layers:
            weight = layer.weight.flatten()
            squares = weight.to(summable(weight)).square().sort(descending=True).values
            scores.append((squares / squares.cumsum(0)).nan_to_num(0).cpu())
        pooled = torch.cat(scores)
        kept = top(pooled, kept_count(len(pooled), sparsity)).split(list(map(len, scores)))
        return [1 - int(torch.count_nonzero(own)) / len(own) for own in kept]


@dataclass(frozen=True)
class OWL:
    """Leaves denser the blocks that have more outliers among Wanda's scores. Yin et al. 2024.

    It needs `calibration` batches.

    Args:
        outlier: A score is an outlier if it is over this many times its block's mean.
        spread: The sparsest block and the densest lie twice this far apart.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 8))
        >>> options = {"allocation": wb.allocations.OWL(3), "calibration": [torch.randn(32, 8)]}
        >>> sparsifier = wb.sparsify(model, None, "wanda", "unstructured", 0.7, **options)
    """

    outlier: float = 5.0
    spread: float = 0.08

    def __post_init__(self) -> None:
        require_number("outlier", self.outlier)
        require_number("spread", self.spread, 0, 0.5)

    def setup(self, layers: Layers) -> None:
        """Refuses to go on without calibration batches."""
        layers.require_data("inputs")

    def __call__(self, layers: Layers, sparsity: float) -> list[float]:
        blocks = defaultdict(list)
        for layer in layers:
            blocks[layer.block].append(layer)
        shares, sizes = torch.zeros(2, len(blocks), dtype=torch.float64, device="cpu")
        for index, members in enumerate(blocks.values()):
            scores: Tensor = torch.cat(
                [(x.weight.abs() * x.input_norms).flatten() for x in members]
            )
            outliers = torch.count_nonzero(scores > self.outlier * scores.mean())
            shares[index], sizes[index] = int(outliers) / len(scores), len(scores)
        reach = float(shares.max() - shares.min())
        relief = 2 * self.spread * (shares - shares.min()) / (reach or 1)
        own = (sparsity - relief + relief @ sizes / sizes.sum()).clamp(0, _MOST_SPARSITY)
        by_block = dict(zip(blocks, own.tolist(), strict=True))
        return [by_block[layer.block] for layer in layers]
