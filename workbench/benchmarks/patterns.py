"""A Linear under `wb.sparsify`, for each kind of mask, beside dense torch and beside its peers."""

import copy
import functools
import importlib.util
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench import methods
from workbench._errors import BackendError
from workbench.backends import onednn
from workbench.benchmarks.case import CPU, Case, Shape, Sizes, Work, compare, repeated, shape_name
from workbench.benchmarks.dense_rivals import with_onednn, with_rivals
from workbench.benchmarks.layers import both_ways, layer_work, random_linear
from workbench.patterns import parse_pattern
from workbench.sparsity.sparsify import sparsify
from workbench.training.metrics.rivals import speed_limit
from workbench.training.runtime.hardware import Hardware


class Recipe(NamedTuple):
    pattern: str
    sparsity: float | None = None
    straight_through: bool = False
    mvue: bool = False

    def __str__(self) -> str:
        rule = "MVUE" if self.mvue else "SR-STE" if self.straight_through else "fixed mask"
        return f"{self.mask}, {rule}"

    @property
    def mask(self) -> str:
        return self.pattern if self.sparsity is None else f"{self.sparsity:.0%} {self.pattern}"

    @property
    def limit(self) -> float:
        density = 1 - float(parse_pattern(self.pattern, self.sparsity).sparsity)
        return speed_limit(density, self.straight_through and not self.mvue)


RECIPES = (
    Recipe("2:4t", straight_through=True),
    Recipe("2:4t", straight_through=True, mvue=True),
    *map(Recipe, ("2:4t", "2:4", "1:4")),
    *(Recipe("unstructured", sparsity) for sparsity in (0.9, 0.95)),
    Recipe("block:4x4", 0.9),
    Recipe("64:2:8"),
)
SERVED = Recipe("2:4"), Recipe("unstructured", 0.9)
CURVE = tuple(
    Recipe(pattern, sparsity)
    for pattern in ("unstructured", "block:4x4")
    for sparsity in (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98)
) + tuple(map(Recipe, ("2:4t", "2:4", "1:4", "1:8", "1:16")))
_SERVED_REPEATS = 10


class _Still(torch.optim.Optimizer):
    """Leaves the weights alone, so that a step is just the Sparsifier's own work."""

    def step(self, closure: Any = None) -> Any:
        return None


def _sparse_work(layer: nn.Module, recipe: Recipe, backend: str, passes_of: Any) -> Any:
    passes = passes_of(layer := copy.deepcopy(layer))
    optimizer = _Still(layer.parameters(), {})
    method = methods.SRSTE(mvue=recipe.mvue) if recipe.straight_through else "magnitude"
    sparsifier = sparsify(
        layer, optimizer, method, recipe.pattern, recipe.sparsity, backend=backend
    )

    def work() -> list[Tensor]:
        results = passes()
        optimizer.step()
        return results

    return work, sparsifier, layer.weight


def recipe_case(
    recipe: Recipe, shape: Shape, tokens: int, hardware: Hardware = CPU, backend: str = "cpu"
) -> Case:
    layer, x, dy = random_linear(shape, tokens, hardware)

    def passes_of(own: nn.Module, precision: str = hardware.precision) -> Work:
        return layer_work(own, x, dy, precision)

    (ours, sparsifier, weight), (masked, *_) = (
        _sparse_work(layer, recipe, own, passes_of) for own in (backend, "masked")
    )
    name, peers = f"forward + backward, {recipe}", {"masked": masked}
    error = compare(name, ours(), masked())
    case = Case(name, shape_name(shape), tokens, passes_of(layer), ours, error, limit=recipe.limit)
    if hardware.runs_ahead:
        if (record := sparsifier.report()["weight"]).backend != backend:
            raise BackendError(f"{name} ran on {record.backend}, not on {backend}: {record.note}.")
        return case
    if hardware.precision == "fp32" and not recipe.straight_through:
        peers["CSR"] = _csr_work(weight.detach(), layer.bias.detach(), x.detach(), dy)
        if importlib.util.find_spec("sparseprop"):
            peers["SparseProp"] = _sparseprop_work(weight.detach(), layer.bias.detach(), x, dy)
    return with_rivals(replace(case, peers=peers), hardware, layer, passes_of)


def _csr_work(weight: Tensor, bias: Tensor, x: Tensor, dy: Tensor) -> Work:
    """At its best: both orientations are converted beforehand, and no result is transposed back."""
    with warnings.catch_warnings(action="ignore"):  # that the layout is in beta
        straight, across = weight.to_sparse_csr(), weight.T.contiguous().to_sparse_csr()
    return lambda: (
        torch.addmm(bias[:, None], straight, x.T.contiguous()),
        across @ (slopes := dy.T.contiguous()),
        torch.sparse.sampled_addmm(straight, slopes, x.T.contiguous().T, beta=0),
        dy.sum(0),
    )


def _sparseprop_work(weight: Tensor, bias: Tensor, x: Tensor, dy: Tensor) -> Work:
    layer = importlib.import_module("sparseprop.modules").SparseLinear(weight, nn.Parameter(bias))
    return functools.partial(both_ways, layer, x, dy)


def pattern_cases(recipes: tuple[Recipe, ...], sizes: Sizes) -> Iterator[Case]:
    for recipe in recipes:
        yield from (recipe_case(recipe, s, sizes.tokens, sizes.hardware) for s in sizes.shapes)


def served_cases(side: int, batches: tuple[int, ...] = (1, 8, 64)) -> Iterator[Case]:
    from workbench.packing.load import load_packed  # which needs safetensors
    from workbench.packing.save import save_packed

    for recipe in SERVED:
        dense = nn.Linear(side, side).requires_grad_(False)
        sparsify(dense, None, "magnitude", recipe.pattern, recipe.sparsity).finalize()
        with tempfile.TemporaryDirectory() as folder:
            save_packed(dense, path := Path(folder, "layer.safetensors"))
            ours = load_packed(path, nn.Linear(side, side), backend="cpu")
        yield from (_served_case(recipe, dense, ours, tokens) for tokens in batches)


def _served_case(recipe: Recipe, dense: nn.Linear, ours: nn.Module, tokens: int) -> Case:
    x, name = torch.randn(tokens, dense.in_features), f"inference, {recipe.mask}, loaded packed"
    error, shape = compare(name, [ours(x)], [dense(x)]), (dense.out_features, dense.in_features)

    def work_of(layer: Callable[[Tensor], Tensor]) -> Work:
        return repeated(functools.partial(layer, x), _SERVED_REPEATS)

    works = work_of(dense), work_of(ours)
    case = Case(name, shape_name(shape), tokens, *works, error, _SERVED_REPEATS, limit=recipe.limit)
    return with_onednn(case, lambda: work_of(onednn.packed_product(dense, tokens)))
