"""STE through a soft threshold, so that the effective weight is continuous in the latent one.

Each kept weight shrinks by the largest magnitude that its group prunes. One factor for the layer,
fitted by least squares at the start and then frozen, restores the scale. Hu et al. 2024.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.patterns import NM, FanIn, Pattern, Unstructured
from workbench.patterns._stack import from_rows, from_tiles, rows, tiles
from workbench.sparsity.layer import Layer
from workbench.sparsity.methods.ste import STE


@dataclass(frozen=True)
class SSTE(STE):
    name = "s_ste"
    _takes_pruning_func = False

    def _objection(self, pattern: Pattern) -> str | None:
        if isinstance(pattern, Unstructured | FanIn) or (
            isinstance(pattern, NM) and not pattern.transposable
        ):
            return None
        return "each group to have one threshold: use N:M without the t, 'unstructured' or 'fan_in'"

    def _is_plain_magnitude(self, layer: Layer) -> bool:
        return False

    def _effective(self, layer: Layer) -> Tensor:
        weight, mask = layer.stack(layer.weight), layer.stack(layer.mask)
        size = weight.abs()
        threshold = _largest_in_group(size.masked_fill(mask, 0), layer.target)
        soft = size.sub_(threshold).clamp_(min=0).copysign_(weight).masked_fill_(~mask, 0)
        if "scale" not in layer.state and (energy := float(soft.double().square().sum())):
            layer.state["scale"] = float((soft.double() * weight).sum()) / energy
        return layer.unstack(soft.mul_(layer.state.get("scale", 1.0)))


def _largest_in_group(values: Tensor, pattern: Pattern) -> Tensor:
    """For each entry, in a shape that broadcasts."""
    if isinstance(pattern, NM):
        groups = tiles(values, 1, pattern.m, 0)
        largest = functools.reduce(torch.maximum, groups.split(1, -1))
        return from_tiles(largest.expand_as(groups), values.shape)
    if isinstance(pattern, FanIn):
        matrix = rows(values)
        return from_rows(matrix.amax(1, keepdim=True).expand_as(matrix), values.shape)
    return values.max()
