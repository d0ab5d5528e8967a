"""SparseGPT: prune column by column, and let the columns still to come make up for each loss.

With H the inputs' second moment and H^-1 = U^T U, a weight in column j is worth w^2 / U_jj^2, and
pruning it takes (w / U_jj) * U[j, j:] from its row. Frantar & Alistarh 2023.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import workbench as wb
from workbench.methods import (
    Layers,
    LayerView,
    Magnitude,
    Method,
    Reweighted,
    Traits,
    from_rows,
    kept_count,
    require_int,
    require_number,
    rows,
    top,
)
from workbench.patterns import NM, VNM, Unstructured

Choose = Callable[[Tensor, range], Tensor]


@dataclass(frozen=True)
class SparseGPT(Method):
    """Prunes a trained model, and updates the weights that stay to make up for it.

    Args:
        damping: This times the mean of H's diagonal is added to that diagonal.
        block_size: An unstructured mask is chosen this many columns at a time. An N:M one is
            chosen a group at a time, and any other before the sweep.

    Example:
        >>> method, batches = wb.methods.SparseGPT(damping=0.1), [torch.randn(32, 8)]
        >>> sparsifier = wb.sparsify(nn.Linear(8, 8), None, method, calibration=batches)
    """

    damping: float = 0.01
    block_size: int = 128

    name = "sparsegpt"

    def __post_init__(self) -> None:
        require_number("damping", self.damping)
        require_int("block_size", self.block_size)

    def traits(self) -> Traits:
        return Traits(fixed=True, together=True, reads_grad=False)

    def setup(self, layers: Layers) -> None:
        layers.require_data("inputs")

    def for_dry_run(self) -> Method:
        return Magnitude()

    def update_all(self, layers: Layers) -> Iterable[tuple[LayerView, Any]]:
        # By magnitude, since a layer's inputs depend on how the ones before it were pruned.
        layers.allocate(self.scores)
        for layer, hessian, weight in layers.inputs(lambda x: 2 * x.mT @ x):
            # (groups, reduction, outputs), so that a column of the weight is contiguous.
            columns = _columns(weight, len(hessian)).to(hessian.dtype, copy=True).contiguous()
            unused = hessian.diagonal(dim1=1, dim2=2) == 0
            columns.masked_fill_(unused[..., None], 0)
            upper = self._inverse_factor(layer, hessian, unused)
            mask = _sweep(columns, upper, *self._plan(layer, columns, upper), self.block_size)
            weight.copy_(_stack(columns.masked_fill_(~mask, 0), layer.shape))
            yield layer, Reweighted(_stack(mask, layer.shape), weight)

    def _inverse_factor(self, layer: LayerView, hessian: Tensor, unused: Tensor) -> Tensor:
        wide = hessian.to(torch.float64, copy=True)
        diagonal = wide.diagonal(dim1=1, dim2=2).masked_fill_(unused, 1)
        diagonal += self.damping * diagonal.mean(1, keepdim=True)
        # H = R R^T with R upper triangular gives U = R^-1, and R is the flipped H's Cholesky
        # factor.
        lower, failed = torch.linalg.cholesky_ex(wide.flip(1, 2))
        if failed.any():
            raise wb.InputError(
                f"the calibration inputs of {layer.name} are too few or too alike for "
                f"damping={self.damping}. Raise it, or give more batches."
            )
        identity = torch.eye(wide.shape[1], dtype=wide.dtype, device=wide.device)
        upper = torch.linalg.solve_triangular(lower.flip(1, 2), identity, upper=True)
        return upper.to(hessian.dtype).contiguous()

    def _plan(self, layer: LayerView, columns: Tensor, upper: Tensor) -> tuple[list[range], Choose]:
        """The runs of columns whose masks are chosen together, and how."""
        pattern, (groups, size, outputs) = layer.pattern, columns.shape
        if isinstance(pattern, NM | VNM):
            channels = layer.shape[-1]
            starts = [j for j in range(size) if j % channels % pattern.m == 0]
            return _runs(starts, size), lambda worth, run: pattern.choose(worth.mT).mT

        def by_budget(worth: Tensor, run: range) -> Tensor:
            ranked = worth.mT.reshape(layer.experts or 1, -1)  # each has a budget of its own
            height = groups * outputs // len(ranked)
            before, after = (
                kept_count(height * j, pattern.sparsity) for j in (run.start, run.stop)
            )
            kept = torch.stack([top(own, after - before) for own in ranked])
            return kept.view(worth.mT.shape).mT

        runs = _runs(range(0, size, self.block_size), size)
        if isinstance(pattern, Unstructured):
            return runs, by_budget
        whole = _columns(layer.choose(_stack(_worth(columns, upper), layer.shape)), groups)
        return runs, lambda worth, run: whole[:, run.start : run.stop]


def _sweep(columns: Tensor, upper: Tensor, runs: list[range], choose: Choose, block: int) -> Tensor:
    """Updates `columns` in place, and returns the mask. Beyond a block, updates come in one
    product."""
    mask = torch.empty_like(columns, dtype=torch.bool)
    for _, members in itertools.groupby(runs, lambda run: run.start // block):
        together = list(members)
        first, last = together[0].start, together[-1].stop
        errors = torch.empty_like(columns[:, first:last])
        for run in together:
            span = slice(run.start, run.stop)
            mask[:, span] = choose(_worth(columns[:, span], upper[:, span, span]), run)
            for j in run:
                error = columns[:, j].masked_fill(mask[:, j], 0).div_(upper[:, j, j, None])
                columns[:, j:last].addcmul_(upper[:, j, j:last, None], error[:, None], value=-1)
                errors[:, j - first] = error
        columns[:, last:].baddbmm_(upper[:, first:last, last:].mT, errors, alpha=-1)
    return mask


def _worth(columns: Tensor, upper: Tensor) -> Tensor:
    return (columns / upper.diagonal(dim1=1, dim2=2)[..., None]).square_()


def _runs(starts: Sequence[int], end: int) -> list[range]:
    return [range(*pair) for pair in itertools.pairwise([*starts, end])]


def _columns(stack: Tensor, groups: int) -> Tensor:
    return rows(stack, channels_last=True).unflatten(0, (groups, -1)).mT


def _stack(columns: Tensor, shape: torch.Size) -> Tensor:
    return from_rows(columns.mT.flatten(0, 1), shape, channels_last=True)
