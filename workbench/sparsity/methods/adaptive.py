"""AST: STE for retraining a language model, with a rising decay that bypasses Adam's momentum.

With m the first moment of the loss's gradient alone, u = m + lambda_t (1 - M) W, the second moment
averages u^2, and the step is Adam's on u. lambda_t = lambda min(1, t / ramp). Huang et al. 2025.
"""

from dataclasses import dataclass

from torch.optim import Adam

import workbench as wb
from workbench.methods import STE, Layers, LayerView, require_duration, require_number


@dataclass(frozen=True)
class AST(STE):
    """Retrains a model at N:M with Adam or AdamW. The paper also distils from the dense model.

    Args:
        decay: The last value of lambda.
        ramp: The time that lambda takes to rise to it.
        mvue, score: As for `STE`.

    Example:
        >>> method = wb.methods.AST(decay=1e-4)
    """

    decay: float = 6e-5
    ramp: float = 0.25

    name = "ast"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("decay", self.decay)
        require_duration("ramp", self.ramp)

    def setup(self, layers: Layers) -> None:
        layers.timeline.steps("ramp", self.ramp)
        for layer in layers:
            if not isinstance(layer.optimizer, Adam) or layer.param_group.get("amsgrad"):
                raise wb.InputError(
                    f"method {self.name!r} changes the step of Adam or AdamW (without amsgrad), "
                    f"and {layer.name} is updated by {type(layer.optimizer).__name__}. Use AdamW, "
                    "or method 'sr_ste'."
                )

    def before_step(self, layer: LayerView) -> None:
        if not layer.first:  # to take the step again from
            layer.state["before"] = [layer.weight, layer.optimizer_state("exp_avg_sq")]

    def after_step(self, layer: LayerView) -> None:
        """Replaces the step that Adam took, and its second moment."""
        weight, variance = layer.state.pop("before", (None, None))
        if weight is None or layer.skipped:
            return
        group, steps = layer.param_group, float(layer.optimizer_state("step"))
        rate, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
        taken, ramp = layer.step - layer.timeline.start, layer.timeline.steps("ramp", self.ramp)
        pull = self.decay * min(1, taken / (ramp or taken)) * weight.masked_fill(layer.mask, 0)
        update = layer.optimizer_state("exp_avg").add_(pull)
        variance = (0 if variance is None else beta2 * variance) + (1 - beta2) * update.square()
        layer.set_optimizer_state("exp_avg_sq", variance)
        scale = (variance / (1 - beta2**steps)).sqrt_().add_(group["eps"])
        weight *= 1 - (rate * group["weight_decay"] if group["decoupled_weight_decay"] else 0)
        layer.set_weight(weight.addcdiv_(update, scale, value=-rate / (1 - beta1**steps)))
