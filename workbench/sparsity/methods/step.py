"""STEP: train dense until Adam's second moment has settled, then freeze it and go on with STE.

The switch comes once the mean change of that moment, over the last 1 / (1 - beta2) steps, is below
Adam's eps. From then on a pruned layer moves by lr * m / sqrt(v + eps). Lu et al. 2023.
"""

import math
import statistics
from dataclasses import dataclass, replace

from torch.optim import Adam

import workbench as wb
from workbench.methods import STE, Layers, LayerView, Timeline, Traits, require_duration


@dataclass(frozen=True)
class STEP(STE):
    """Dense Adam until its second moment settles, and then STE with that moment frozen.

    Args:
        earliest: The switch comes after this.
        latest: It comes here, if not before.
        mvue, score: As for `STE`.

    Example:
        >>> method = wb.methods.STEP(earliest=0.2, latest=0.4)
    """

    earliest: float = 0.1
    latest: float = 0.5

    name = "step"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_duration("earliest", self.earliest)
        require_duration("latest", self.latest)

    def traits(self) -> Traits:
        return replace(super().traits(), together=True)

    def _bounds(self, timeline: Timeline) -> tuple[int, int]:
        return timeline.steps("earliest", self.earliest), timeline.steps("latest", self.latest)

    def setup(self, layers: Layers) -> None:
        timeline, (earliest, latest) = layers.timeline, self._bounds(layers.timeline)
        last = timeline.total or latest if timeline.end is None else timeline.end - 1
        if not max(earliest, 1) <= latest <= last:
            raise wb.InputError(
                f"latest (step {latest}) must lie from step {max(earliest, 1)} to step {last}: "
                "after earliest, and before the run or its sparse phase ends."
            )
        for layer in layers:
            if not isinstance(layer.optimizer, Adam) or layer.param_group.get("amsgrad"):
                raise wb.InputError(
                    "method 'step' freezes the second moment of Adam or AdamW (without amsgrad), "
                    f"and {layer.name} is updated by {type(layer.optimizer).__name__}."
                )

    def stays_dense(self, layers: Layers) -> bool:
        state, step = layers.shared, layers.step
        if state.get("switched"):
            return False
        seen = [layer for layer in layers if "change" in layer.state]
        total = sum(layer.state.pop("change") for layer in seen)
        changes, group = state.setdefault("changes", []), (seen or layers)[0].param_group
        if seen and math.isfinite(total):
            changes.append(total / sum(layer.shape.numel() for layer in seen))
            del changes[: -int(1 / (1 - float(group["betas"][1])) + 1e-6)]
        earliest, latest = self._bounds(layers.timeline)
        settled = step > earliest and bool(changes) and statistics.fmean(changes) < group["eps"]
        state["switched"] = settled or step >= latest
        return not state["switched"]

    def before_step(self, layer: LayerView) -> None:
        group, state = layer.param_group, layer.state
        beta2, steps = float(group["betas"][1]), layer.optimizer_state("step")
        if not layer.shared.get("switched") and (grad := layer.grad) is not None:
            coupled = 0 if group["decoupled_weight_decay"] else group["weight_decay"]
            gap = (grad.float() + coupled * layer.weight).square_()
            gap -= 0 if steps is None else layer.optimizer_state("exp_avg_sq")
            state["change"] = (1 - beta2) * float(gap.abs_().sum())
        elif not layer.first and steps is not None:
            state["before"] = layer.weight  # to take the step again from
            if "variance" not in state:
                state["variance"] = layer.to_parameter(layer.optimizer_state("exp_avg_sq"))
                state["correction"] = 1 - beta2 ** float(steps)

    def after_step(self, layer: LayerView) -> None:
        """Replaces the step that Adam took with the one from the frozen moment."""
        if (weight := layer.state.pop("before", None)) is None or layer.skipped:
            return
        group, variance = layer.param_group, layer.from_parameter(layer.state["variance"])
        layer.set_optimizer_state("exp_avg_sq", variance)
        rate = float(group["lr"])
        decay = rate * group["weight_decay"] if group["decoupled_weight_decay"] else 0
        size = rate / (1 - float(group["betas"][0]) ** float(layer.optimizer_state("step")))
        scale = (variance / (layer.state["correction"] or 1)).add_(group["eps"]).sqrt_()
        weight.mul_(1 - decay).addcdiv_(layer.optimizer_state("exp_avg"), scale, value=-size)
        layer.set_weight(weight)
