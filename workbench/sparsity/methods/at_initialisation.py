"""Scores that need no training.

SNIP keeps the largest |w * dL/dw|. Lee et al. 2019.
GraSP keeps the largest w * (H g): the weights whose loss would weaken the gradient most. Wang et
al. 2020.
SynFlow keeps the largest |w * dR/dw|, where R sums the outputs of the network of |w| on an input of
ones. It prunes a little at a time, and so empties no layer. Tanaka et al. 2020.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

import workbench as wb
from workbench.methods import (
    Layers,
    LayerView,
    Method,
    Traits,
    demoted,
    require_int,
    require_number,
)

_ONCE = Traits(fixed=True, together=True, reads_grad=False)


@dataclass(frozen=True)
class SNIP(Method):
    """Keeps the largest magnitudes of weight times gradient, on the calibration batches.

    Example:
        >>> data = {"calibration": [torch.randn(4, 8)], "loss_fn": lambda model, x: model(x).sum()}
        >>> sparsifier = wb.sparsify(nn.Linear(8, 8), method=wb.methods.SNIP(), **data)
    """

    name = "snip"

    def traits(self) -> Traits:
        return replace(_ONCE, score="saliency")

    def default_allocation(self) -> str:
        return "global"

    def setup(self, layers: Layers) -> None:
        layers.require_data()

    def update_all(self, layers: Layers) -> Iterable[tuple[LayerView, Any]]:
        layers.take_gradient()
        return super().update_all(layers)


@dataclass(frozen=True)
class GraSP(Method):
    """Keeps the weights that best preserve the gradient's norm, on the calibration batches.

    Args:
        temperature: It divides the logits of any cross-entropy in the loss.

    Example:
        >>> method = wb.methods.GraSP(temperature=100)
    """

    temperature: float = 200.0

    name = "grasp"

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature, least=1e-6)

    def traits(self) -> Traits:
        return replace(_ONCE, score=lambda weight, grad: weight * grad)

    def default_allocation(self) -> str:
        return "global"

    def setup(self, layers: Layers) -> None:
        layers.require_data()

    def update_all(self, layers: Layers) -> Iterable[tuple[LayerView, Any]]:
        # Fused attention has no second derivative.
        with _Temperature(self.temperature), sdpa_kernel(SDPBackend.MATH):
            layers.take_gradient(along=layers.take_gradient())
        return super().update_all(layers)


class _Temperature(TorchFunctionMode):
    def __init__(self, temperature: float) -> None:
        super().__init__()
        self._temperature = temperature

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.cross_entropy:
            args = args[0] / self._temperature, *args[1:]
        return func(*args, **kwargs or {})


@dataclass(frozen=True)
class SynFlow(Method):
    """Keeps the weights that carry the most flow from an input of ones. It needs only an input's
    shape, from `example_inputs` or `calibration`.

    Args:
        rounds: How many times it scores the weights, pruning a little more each time.

    Example:
        >>> method, example = wb.methods.SynFlow(rounds=10), torch.ones(1, 8)
        >>> sparsifier = wb.sparsify(nn.Linear(8, 8), None, method, example_inputs=example)
    """

    rounds: int = 100

    name = "synflow"

    def __post_init__(self) -> None:
        require_int("rounds", self.rounds)

    def traits(self) -> Traits:
        return _ONCE

    def default_allocation(self) -> str:
        return "global"

    def setup(self, layers: Layers) -> None:
        layers.require_data("example")

    def for_dry_run(self) -> Method:
        return replace(self, rounds=1)

    def update_all(self, layers: Layers) -> Iterable[tuple[LayerView, Any]]:
        masks = {layer: layer.alive for layer in layers}
        size = sum(layer.shape.numel() for layer in layers)
        sparsity = sum(layer.pattern.sparsity * layer.shape.numel() for layer in layers) / size
        with layers.trial():
            run = layers.forward_on(_ones)
            with layers.converted(_positive):
                for done in range(1, self.rounds + 1):
                    flows = _flows(layers, masks, run)
                    removed = 1 - (1 - sparsity) ** (done / self.rounds)
                    share = removed / sparsity if sparsity and done < self.rounds else 1
                    layers.allocate(flows.__getitem__, share)
                    masks = {layer: layer.choose(flow) for layer, flow in flows.items()}
        return masks.items()


def _flows(
    layers: Layers, masks: dict[LayerView, Tensor], run: Callable[[], list[Tensor]]
) -> dict[LayerView, Tensor]:
    weights = {x: x.weight.double().abs_().mul_(mask).requires_grad_() for x, mask in masks.items()}
    with layers.holding(weights):
        total = sum((output.sum() for output in run() if output.requires_grad), torch.zeros(()))
        if not (total.requires_grad and total.isfinite()):
            raise wb.InputError(
                f"method 'synflow' cannot score a model whose outputs sum to {total:g}."
            )
        # Divided by the total, since a deep network's flows would overflow the kernels' fp32.
        scaled = total / total.detach().abs().clamp(min=1e-300)
        grads = torch.autograd.grad(scaled, list(weights.values()), materialize_grads=True)
    return {
        layer: demoted((weights[layer].detach() * grad).abs_(), masks[layer])
        for layer, grad in zip(weights, grads, strict=True)
    }


def _ones(x: Tensor) -> Tensor:
    dtype = torch.float64 if x.is_floating_point() else None
    return x if x.dtype == torch.bool else torch.ones_like(x, dtype=dtype)


def _positive(tensor: Tensor) -> Tensor:
    """An attention mask's minus infinity is no weight, and keeps its sign."""
    wide = tensor.double()
    return torch.where(wide.isfinite(), wide.abs(), wide)
