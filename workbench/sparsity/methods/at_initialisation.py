"""Scores that need no training.

SNIP keeps the largest |w * dL/dw|. Lee et al. 2019.
GraSP keeps the largest w * (H g): the weights whose loss would weaken the gradient most. Wang et
al. 2020.
SynFlow keeps the largest |w * dR/dw|, where R sums the outputs of the network of |w| on an input of
ones. It prunes a little at a time, and so empties no layer. Tanaka et al. 2020.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from workbench._errors import InputError, require_int, require_number
from workbench.patterns._eased import eased
from workbench.sparsity import scores
from workbench.sparsity.calibration.batches import Calibration, edges, substituted
from workbench.sparsity.engine.sparse_param import SparseParam
from workbench.sparsity.interface.layer_view import LayerView
from workbench.sparsity.interface.method import Chosen
from workbench.sparsity.methods.fixed import (
    Fixed,
    alive,
    require_data,
    require_whole,
    set_gradients,
)
from workbench.sparsity.selection import allocation


class _FromGradient(Fixed):
    """Ranks by the weight times a gradient that is taken on the calibration batches."""

    _joint = True

    def _check(self, layers: Sequence[SparseParam]) -> None:
        require_data(self, layers)

    def _gradients(
        self, calibration: Calibration, weights: Mapping[SparseParam, Tensor]
    ) -> list[Tensor]:
        return calibration.mean_gradient(weights)

    def _choose(self, layers: Sequence[SparseParam]) -> Chosen:
        set_gradients(layers, functools.partial(self._gradients, layers[0].context.calibration))
        return super()._choose(layers)


@dataclass(frozen=True)
class SNIP(_FromGradient):
    name = "snip"

    def _rank(self, layer: LayerView) -> Tensor:
        return scores.evaluate("saliency", layer)


@dataclass(frozen=True)
class GraSP(_FromGradient):
    """`temperature` divides the logits of any cross-entropy in the loss."""

    temperature: float = 200.0

    name = "grasp"

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature, least=1e-6)

    def _rank(self, layer: LayerView) -> Tensor:
        return scores.evaluate(lambda weight, grad: weight * grad, layer)

    def _gradients(
        self, calibration: Calibration, weights: Mapping[SparseParam, Tensor]
    ) -> list[Tensor]:
        def along_gradient(loss: Tensor) -> Tensor:
            ends = edges([loss]), edges(weights.values()), torch.ones_like(loss)
            own = torch.autograd.grad(*ends, create_graph=True, allow_unused=True)
            return 0 * loss + sum(
                (a * b).sum().to(loss.device)
                for a, b in zip(own, mean, strict=True)
                if a is not None
            )

        with _Temperature(self.temperature), sdpa_kernel(SDPBackend.MATH):
            mean = calibration.mean_gradient(weights)
            return calibration.mean_gradient(weights, along_gradient)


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
class SynFlow(Fixed):
    """It takes only the shape of the input from `example_inputs` or `calibration`."""

    rounds: int = 100

    name = "synflow"
    _joint = True

    def __post_init__(self) -> None:
        require_int("rounds", self.rounds)

    def _in_rehearsal(self) -> "SynFlow":
        return replace(self, rounds=1)

    def _check(self, layers: Sequence[SparseParam]) -> None:
        calibration = layers[0].context.calibration
        if calibration.example_inputs is None and not calibration.given:
            raise InputError(
                "method 'synflow' needs the shape of an input: give example_inputs or calibration."
            )
        if calibration.example_inputs is None:
            calibration.require(self.name, loss=False)
        require_whole(self, layers)

    def _choose(self, layers: Sequence[SparseParam]) -> Chosen:
        calibration, views = layers[0].context.calibration, list(map(LayerView, layers))
        finals, masks = [layer.pattern for layer in layers], list(map(alive, views))
        sizes = [layer.parameter.numel() for layer in layers]
        sparsity = sum(p.sparsity * n for p, n in zip(finals, sizes, strict=True)) / sum(sizes)
        with calibration.trial(evaluating=True):
            args, kwargs = _ones_as_input(calibration)
            with _positive(calibration.model):
                for done in range(1, self.rounds + 1):
                    flows = _flows(layers, masks, lambda: calibration.model(*args, **kwargs))
                    removed = 1 - (1 - sparsity) ** (done / self.rounds)
                    share = removed / sparsity if sparsity and done < self.rounds else 1
                    for layer, final in zip(layers, finals, strict=True):
                        layer.pattern = eased(final, share)
                    if ranked := {x: f for x, f in flows.items() if x.ranked_globally}:
                        allocation.share_out(list(ranked), list(ranked.values()))
                    masks = [LayerView(layer).choose(flow) for layer, flow in flows.items()]
        return zip(layers, masks, strict=True)


def _flows(
    layers: Sequence[SparseParam], masks: Sequence[Tensor], run: Callable[[], Any]
) -> dict[SparseParam, Tensor]:
    weights = {
        layer: layer.dense().double().abs_().mul_(layer.unstack(mask)).requires_grad_()
        for layer, mask in zip(layers, masks, strict=True)
    }
    with substituted(weights):
        outputs = [x for x in tree_leaves(run()) if isinstance(x, Tensor) and x.requires_grad]
        total = sum((x.sum() for x in outputs), torch.zeros(()))
        if not (total.requires_grad and total.isfinite()):
            raise InputError(
                f"method 'synflow' cannot score a model whose outputs sum to {total:g}."
            )
        # Divided by the total, since a deep network's flows would overflow the kernels' fp32.
        scaled = total / total.detach().abs().clamp(min=1e-300)
        grads = torch.autograd.grad(scaled, list(weights.values()), materialize_grads=True)
    return {
        layer: scores.demoted(layer.layout(weights[layer].detach() * grad).abs_(), mask)
        for layer, grad, mask in zip(layers, grads, masks, strict=True)
    }


def _ones_as_input(calibration: Calibration) -> Any:
    """The arguments of the model's first call, with ones for each tensor but a boolean mask."""
    calls: list[Any] = []
    handle = calibration.model.register_forward_pre_hook(
        lambda _, *call: calls.append(call), with_kwargs=True
    )
    with handle, torch.no_grad():
        if calibration.example_inputs is None:
            calibration.run(calibration.batches()[0])
        else:
            calibration.call(calibration.example_inputs)
    if not calls:
        raise InputError("loss_fn never calls the model itself, so give example_inputs.")

    def ones(x: Tensor) -> Tensor:
        dtype = torch.float64 if x.is_floating_point() else None
        return x if x.dtype == torch.bool else torch.ones_like(x, dtype=dtype)

    return tree_map_only(Tensor, ones, calls[0])


@contextlib.contextmanager
def _positive(model: nn.Module) -> Iterator[None]:
    """For a while, every parameter and buffer is its magnitude, in float64."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            tables: Any = module._parameters, module._buffers
            for table in tables:
                stack.callback(table.update, dict(table))
                for name, tensor in table.items():
                    if tensor is not None and tensor.is_floating_point():
                        wide = tensor.detach().double()
                        # An attention mask's minus infinity is no weight.
                        table[name] = torch.where(wide.isfinite(), wide.abs(), wide)
        yield
