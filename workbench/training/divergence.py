"""Names the layer at which a run stopped being finite."""

import torch
from torch import Tensor, nn

from workbench._errors import TrainingError


def require_finite_weights(model: nn.Module, step: int) -> None:
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise _error(step, f"the weight {name} holds NaN or infinity")


def explain_loss(model: nn.Module, inputs: Tensor, step: int) -> TrainingError:
    """The error for a loss that was not finite on `inputs`."""
    require_finite_weights(model, step)
    found = [] if inputs.isfinite().all() else ["the input batch"]
    names = {module: name or "the model" for name, module in model.named_modules()}

    def inspect(module: nn.Module, arguments: object, output: object) -> None:
        if isinstance(output, Tensor) and not output.isfinite().all():
            found.append(f"the output of {names[module]}")

    handles = [module.register_forward_hook(inspect) for module in names]
    try:
        with torch.no_grad():
            model(inputs)
    finally:
        for handle in handles:
            handle.remove()
    return _error(step, f"{found[0]} holds NaN or infinity" if found else "the loss overflowed")


def _error(step: int, cause: str) -> TrainingError:
    return TrainingError(f"training stopped at step {step}: {cause}. Try a lower optimizer.lr.")
