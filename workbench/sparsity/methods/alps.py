"""ALPS: find each layer's sparse weight with the least error in its outputs, by ADMM.

With H the inputs' second moment, scaled to a unit diagonal, and P the choice of the largest:
B = (H + rho I)^-1 (H W - V + rho D), D = P(B + V / rho), V += rho (B - D). rho rises as the mask
settles, and conjugate gradients then refine the weights under it. Meng et al. 2024.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.methods import (
    Layers,
    LayerView,
    Magnitude,
    Method,
    Reweighted,
    Traits,
    from_rows,
    require_int,
    require_number,
    rows,
)

_CHECK_EVERY, _LEAST_ITERATIONS, _SETTLED = 3, 30, 3e-4


@dataclass(frozen=True)
class ALPS(Method):
    """Prunes a trained model, and solves for the weights that stay. It is slower than SparseGPT.

    Args:
        rho: The first weight of the penalty that ties the dense solution to the sparse one.
        iterations: The most steps of ADMM for a layer.
        refinements: The steps of conjugate gradients after those.
        damping: This times the mean of H's diagonal is added to that diagonal.

    Example:
        >>> method, batches = wb.methods.ALPS(), [torch.randn(32, 8)]
        >>> sparsifier = wb.sparsify(nn.Linear(8, 8), None, method, calibration=batches)
    """

    rho: float = 0.1
    iterations: int = 300
    refinements: int = 10
    damping: float = 0.01

    name = "alps"

    def __post_init__(self) -> None:
        require_number("rho", self.rho, least=1e-6)
        require_int("iterations", self.iterations)
        require_int("refinements", self.refinements, least=0)
        require_number("damping", self.damping, least=1e-6)

    def traits(self) -> Traits:
        return Traits(fixed=True, together=True, reads_grad=False)

    def setup(self, layers: Layers) -> None:
        layers.require_data("inputs")

    def for_dry_run(self) -> Method:
        return Magnitude()

    def update_all(self, layers: Layers) -> Iterable[tuple[LayerView, Any]]:
        # By magnitude, since a layer's inputs depend on how the ones before it were pruned.
        layers.allocate(self.scores)
        for layer, hessian, weight in layers.inputs(lambda x: x.mT @ x):
            mask, values = self._solve(layer, hessian, weight)
            yield layer, Reweighted(mask, weight.copy_(values))

    def _solve(self, layer: LayerView, hessian: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        def grouped(own: Tensor) -> Tensor:  # (groups, outputs, reduction)
            return rows(own, channels_last=True).unflatten(0, (len(hessian), -1))

        def restored(own: Tensor) -> Tensor:
            return from_rows(own.flatten(0, 1), layer.shape, channels_last=True)

        def largest(own: Tensor) -> Tensor:
            return grouped(layer.choose(restored(own.abs())))

        diagonal = hessian.diagonal(dim1=1, dim2=2)
        mean = diagonal.mean(1, keepdim=True)
        diagonal += torch.where(mean > 0, self.damping * mean, 1)
        norms = diagonal.sqrt()[:, None]
        hessian, start = hessian / norms / norms.mT, grouped(weight) * norms
        dense = self._admm(hessian, start, largest)
        mask = largest(dense)
        refined = _conjugate_gradients(hessian, start, dense * mask, mask, self.refinements)
        return restored(mask), restored(refined / norms)

    def _admm(self, hessian: Tensor, start: Tensor, largest: Callable[[Tensor], Tensor]) -> Tensor:
        eigenvalues, basis = torch.linalg.eigh(hessian)
        target, rho, rising = start @ hessian, self.rho, False
        earlier = first = largest(start)
        sparse, dual, kept = start * first, torch.zeros_like(start), max(1, int(first.sum()))
        for done in range(1, self.iterations + 1):
            pulled = (target - dual).add_(sparse, alpha=rho)
            dense = (pulled @ basis).div_(eigenvalues[:, None] + rho) @ basis.mT
            sparse = dense + dual / rho
            sparse *= (mask := largest(sparse))
            dual.add_(dense - sparse, alpha=rho)
            if done % _CHECK_EVERY:
                continue
            change, earlier = int(torch.count_nonzero(mask != earlier)) / kept, mask
            rising |= change > 0.005
            if (rising and not change) or (done >= _LEAST_ITERATIONS and change < _SETTLED):
                break
            if rising:
                rho *= 1.3 if change > 0.1 else 1.2 if change > 0.005 else 1.1
            else:  # rho is too high for the mask to move at all
                rho, sparse, dual, earlier = rho / 5, start * first, dual.zero_(), first
        return dense


def _conjugate_gradients(
    hessian: Tensor, start: Tensor, sparse: Tensor, mask: Tensor, steps: int
) -> Tensor:
    """Toward the least (W - start) H (W - start)^T among the W that the mask allows."""
    direction = residual = ((start - sparse) @ hessian) * mask
    energy = residual.square().sum()
    for _ in range(steps):
        bent = (direction @ hessian) * mask
        if not (curvature := (direction * bent).sum()) > 0:
            break
        length, before = energy / curvature, energy
        sparse, residual = sparse + length * direction, residual - length * bent
        energy = residual.square().sum()
        direction = residual + energy / before * direction
    return sparse
