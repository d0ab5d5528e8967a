"""RIA: rank by a weight's share of its row and of its column, times a power of its input's norm.

S_ij = (|W_ij| / sum_k |W_kj| + |W_ij| / sum_k |W_ik|) * x_j^a. Zhang et al. 2024.
"""

from dataclasses import dataclass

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
    require_number,
    rows,
)


@dataclass(frozen=True)
class RIA(Method):
    """Prunes a trained model by relative importance, which keeps whole channels from being lost.

    Args:
        power: a, the power of the inputs' norms.

    Example:
        >>> method, batches = wb.methods.RIA(), [torch.randn(32, 8)]
        >>> sparsifier = wb.sparsify(nn.Linear(8, 8), None, method, calibration=batches)
    """

    power: float = 0.5

    name = "ria"

    def __post_init__(self) -> None:
        require_number("power", self.power)

    def traits(self) -> Traits:
        return Traits(fixed=True, together=True, reads_grad=False)

    def setup(self, layers: Layers) -> None:
        layers.require_data("inputs")

    def for_dry_run(self) -> Method:
        return Magnitude()

    def scores(self, layer: LayerView) -> Tensor:
        norms = layer.input_norms
        size = rows(layer.weight).abs_().to(norms.dtype).unflatten(0, (layer.experts or 1, -1))
        columns, outputs = size.sum(1, keepdim=True), size.sum(2, keepdim=True)
        relative = torch.where(size > 0, size / columns + size / outputs, 0).flatten(0, 1)
        return demoted(from_rows(relative, layer.shape) * norms**self.power, layer.alive)
