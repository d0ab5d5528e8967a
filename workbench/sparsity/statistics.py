"""Mask statistics. Each is a ratio of two sums, so the model's is the ratio of their totals."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.sparsity.layer import Layer

Ratio = tuple[float, float]


def zeros(weight: Tensor) -> Ratio:
    return weight.numel() - int(torch.count_nonzero(weight)), weight.numel()


def divide(ratio: Ratio, if_empty: float = 0.0) -> float:
    return ratio[0] / ratio[1] if ratio[1] else if_empty


def kept(layer: Layer) -> dict[str, Ratio]:
    """How much of the dense weight the mask keeps."""
    magnitude = layer.whole(layer.dense()).float().abs_()
    inside = magnitude.masked_fill(~layer.whole(layer.mask), 0)
    return {
        "kept_magnitude": (float(inside.sum()), float(magnitude.sum())),
        "kept_energy": (float(inside.square_().sum()), float(magnitude.square_().sum())),
    }


def summarise(layers: Sequence[Layer]) -> dict[str, float]:
    each = {layer.name: _ratios(layer) for layer in layers}
    statistics = {}
    for key in ("sparsity", "flip_rate", "kept_magnitude", "kept_energy"):
        if_empty = float(key.startswith("kept"))
        parts, wholes = zip(*(ratios[key] for ratios in each.values()), strict=True)
        statistics[f"mask/{key}"] = divide((sum(parts), sum(wholes)), if_empty)
        for name, ratios in each.items():
            statistics[f"layer/{name}/{key}"] = divide(ratios[key], if_empty)
    statistics["mask/flip_interval"] = float(max(layer.flip_interval for layer in layers))
    return statistics


def _ratios(layer: Layer) -> dict[str, Ratio]:
    flips = 0
    if layer.previous_mask is not None:
        flips = int(torch.count_nonzero(layer.whole(layer.mask ^ layer.previous_mask)))
    return {
        "sparsity": zeros(layer.whole(layer.weight)),
        "flip_rate": (flips, layer.parameter.numel()),
        **(layer.kept_when_pruned or kept(layer)),
    }
