"""STEP: train dense until Adam's second moment has settled, then freeze it and go on with STE.

The switch comes once the mean change of that moment, over the last 1 / (1 - beta2) steps, is below
Adam's eps. From then on a pruned layer moves by lr * m / sqrt(v + eps). Lu et al. 2023.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Adam

from workbench._errors import InputError
from workbench.sparsity.engine import shards
from workbench.sparsity.engine.optimizers import group_of
from workbench.sparsity.engine.sparse_param import SparseParam
from workbench.sparsity.engine.timeline import check_duration, to_steps
from workbench.sparsity.methods.ste import STE


@dataclass(frozen=True)
class STEP(STE):
    """The switch comes after `earliest`, and at `latest` if not before."""

    earliest: float = 0.1
    latest: float = 0.5

    name = "step"
    _joint = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_duration("earliest", self.earliest)
        check_duration("latest", self.latest)

    def _bounds(self, layer: SparseParam) -> tuple[int, int]:
        total = layer.context.timeline.total
        return to_steps("earliest", self.earliest, total), to_steps("latest", self.latest, total)

    def _check(self, layers: Sequence[SparseParam]) -> None:
        timeline, (earliest, latest) = layers[0].context.timeline, self._bounds(layers[0])
        last = timeline.total or latest if timeline.end is None else timeline.end - 1
        if not max(earliest, 1) <= latest <= last:
            raise InputError(
                f"latest (step {latest}) must lie from step {max(earliest, 1)} to step {last}: "
                "after earliest, and before the run or its sparse phase ends."
            )
        for layer in layers:
            optimizer = layer.optimizer()
            if not isinstance(optimizer, Adam) or _group(layer).get("amsgrad"):
                raise InputError(
                    "method 'step' freezes the second moment of Adam or AdamW (without amsgrad), "
                    f"and {layer.name} is updated by {type(optimizer).__name__}."
                )

    def _waits(self, layers: Sequence[SparseParam]) -> bool:
        """Called once after each step of the dense phase."""
        state, step = layers[0].context.state, min(layer.step for layer in layers)
        if state.get("switched"):
            return False
        seen = [x for x in layers if "change" in x.state]
        total = sum(layer.state.pop("change") for layer in seen)
        changes, group = state.setdefault("changes", []), _group((seen or layers)[0])
        if seen and math.isfinite(total):
            changes.append(total / sum(layer.parameter.numel() for layer in seen))
            del changes[: -int(1 / (1 - float(group["betas"][1])) + 1e-6)]
        earliest, latest = self._bounds(layers[0])
        settled = step > earliest and bool(changes) and statistics.fmean(changes) < group["eps"]
        state["switched"] = settled or step >= latest
        return not state["switched"]

    def _before_step(self, layer: SparseParam, grad_scale: float) -> None:
        super()._before_step(layer, grad_scale)
        if (grad := layer.grad) is None:
            return
        group, moments = _group(layer), _moments(layer)
        if not layer.context.state.get("switched"):
            coupled = 0 if group["decoupled_weight_decay"] else group["weight_decay"]
            gap = (grad.float() / grad_scale + coupled * layer.weight).square_()
            gap -= shards.local(moments["exp_avg_sq"]) if moments else 0
            change = (1 - float(group["betas"][1])) * float(layer.whole(gap).abs_().sum())
            layer.state["change"] = change
        elif layer.sparse and moments:
            assert layer.latent is not None
            layer.latent.copy_(layer.weight)  # to take the step again from
            if "variance" not in layer.state:
                layer.state["variance"] = layer.whole(shards.local(moments["exp_avg_sq"])).clone()
                layer.state["correction"] = 1 - float(group["betas"][1]) ** float(moments["step"])

    def _after_step(self, layer: SparseParam) -> None:
        """Replaces the step that Adam took with the one from the frozen moment."""
        if not (layer.sparse and layer.grad is not None and "variance" in layer.state):
            return
        if getattr(layer.optimizer(), "found_inf", None):
            return
        assert layer.latent is not None
        group, moments = _group(layer), _moments(layer)
        variance = shards.local(moments["exp_avg_sq"])
        variance.copy_(shards.split(layer.state["variance"], layer.parameter))
        rate = float(group["lr"])
        decay = rate * group["weight_decay"] if group["decoupled_weight_decay"] else 0
        size = rate / (1 - float(group["betas"][0]) ** float(moments["step"]))
        scale = (variance / (layer.state["correction"] or 1)).add_(group["eps"]).sqrt_()
        torch.mul(layer.latent, 1 - decay, out=layer.weight)
        layer.weight.addcdiv_(shards.local(moments["exp_avg"]), scale, value=-size)


def _group(layer: SparseParam) -> dict[str, Any]:
    return group_of(layer.optimizer(), layer.parameter)


def _moments(layer: SparseParam) -> dict[str, Any]:
    optimizer = layer.optimizer()
    return {} if optimizer is None else optimizer.state.get(layer.parameter, {})
