"""Names the layer at which a run stopped being finite."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from workbench._errors import TrainingError
from workbench._internals.torch import tree_leaves
from workbench.sparsity.engine import shards
from workbench.training.tasks import predict


def require_finite_weights(model: nn.Module, step: int) -> None:
    for name, parameter in model.named_parameters():
        if not shards.whole(parameter).isfinite().all():
            raise _error(step, f"the weight {name} holds NaN or infinity")


def explain_loss(model: nn.Module, inputs: Any, step: int) -> TrainingError:
    """The error for a loss that was not finite on `inputs`."""
    require_finite_weights(model, step)
    tensors = (leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor))
    found = [] if all(tensor.isfinite().all() for tensor in tensors) else ["the input batch"]
    names = {module: name or "the model" for name, module in model.named_modules()}

    def inspect(module: nn.Module, arguments: object, output: object) -> None:
        if isinstance(output, Tensor) and not output.isfinite().all():
            found.append(f"the output of {names[module]}")

    handles = [module.register_forward_hook(inspect) for module in names]
    try:
        # A task of the user's own may call the model in some other way.
        with torch.no_grad(), contextlib.suppress(TypeError):
            predict(model, inputs)
    finally:
        for handle in handles:
            handle.remove()
    return _error(step, f"{found[0]} holds NaN or infinity" if found else "the loss overflowed")


def _error(step: int, cause: str) -> TrainingError:
    return TrainingError(f"training stopped at step {step}: {cause}. Try a lower optimizer.lr.")
