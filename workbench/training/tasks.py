"""A task is a loss and its metrics."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from workbench._errors import InputError, name_of, require_choice, require_number
from workbench._internals.torch import tree_leaves, tree_map_only
from workbench.data._source import Batch, Source

_LARGEST_EXPONENT = 700  # beyond this a float overflows


def predict(model: nn.Module, inputs: Any) -> Any:
    """Calls the model on a tensor, or a tuple or dict of them. Takes `.logits` if there are any."""
    if isinstance(inputs, Mapping):
        output = model(**inputs)
    else:
        output = model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)
    return getattr(output, "logits", output)


def samples_in(batch: Batch) -> int:
    return next(len(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor))


def piece(batch: Batch, index: int, count: int) -> Batch:
    """One of `count` parts, whose sizes differ by one sample at most."""
    if count == 1:
        return batch
    return tree_map_only(Tensor, lambda tensor: tensor.tensor_split(count)[index], batch)


class Task:
    """Subclass it, and override `measure`. With `state_dict` and `load_state_dict`, a task's own
    state is checkpointed."""

    name: ClassVar[str | None] = None
    """The `task` of the data that it suits. None suits any."""

    def measure(self, model: nn.Module, batch: Batch) -> Tensor | Mapping[str, Tensor]:
        """The batch's mean loss, or a dict of means with `loss` among them."""
        raise NotImplementedError

    def prepare(self, model: nn.Module, data: Source, device: torch.device) -> None:
        """Called once, while the model is still dense."""

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """An evaluation's metrics, from the means over all its samples."""
        return means

    def units(self, batch: Batch) -> dict[str, int]:
        """What throughput counts. A mean is weighted by the last of them."""
        return {"samples": samples_in(batch)}

    def _measure(self, model: nn.Module, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and the other metrics."""
        result = self.measure(model, batch)
        metrics = dict(result) if isinstance(result, Mapping) else {"loss": result}
        loss = metrics.pop("loss", None)
        others = {name: torch.as_tensor(value).detach() for name, value in metrics.items()}
        if not isinstance(loss, Tensor) or any(t.numel() != 1 for t in (loss, *others.values())):
            raise InputError(
                "a task must return the loss as a tensor of one value, or a dict of such with "
                f"'loss' among its keys, not {str(result)[:80]}."
            )
        return loss.reshape(()), {name: value.reshape(()) for name, value in others.items()}


@dataclass(frozen=True)
class FromFunction(Task):
    function: Callable[[nn.Module, Batch], Any]

    def measure(self, model: nn.Module, batch: Batch) -> Any:
        return self.function(model, batch)


def make_task(given: Any) -> Task:
    if isinstance(given, Task) and type(given).measure is not Task.measure:
        return given
    if callable(given) and not isinstance(given, type):
        return FromFunction(given)
    raise InputError(
        "task must be a function of (model, batch), or an instance of workbench.tasks.Task that "
        f"overrides `measure`, and {name_of(given)} is neither."
    )


@dataclass(frozen=True)
class Classification(Task):
    """Cross-entropy and accuracy. Label smoothing applies in training only."""

    label_smoothing: float = 0.0

    name: ClassVar[str | None] = "classification"

    def __post_init__(self) -> None:
        require_number("label_smoothing", self.label_smoothing, 0, 1)

    def measure(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return self._compare(predict(model, batch[0]), batch[1], model.training)

    def _compare(self, logits: Tensor, targets: Tensor, training: bool) -> dict[str, Tensor]:
        if targets.is_floating_point() or targets.numel() != logits.shape[:-1].numel():
            raise InputError(
                f"the targets are {targets.dtype} in shape {tuple(targets.shape)}, and outputs of "
                f"shape {tuple(logits.shape)} need one integer class for each row. Give "
                "y.astype(int) for classes that are floats, and y.argmax(-1) for one-hot rows. "
                "To predict values, use task=regression."
            )
        logits, targets = logits.flatten(0, -2), targets.flatten().long()
        smoothing = self.label_smoothing if training else 0.0
        return {
            "loss": nn.functional.cross_entropy(logits, targets, label_smoothing=smoothing),
            "accuracy": (logits.detach().argmax(-1) == targets).double().mean(),
        }


@dataclass(frozen=True)
class NextToken(Classification):
    """Classification at every position, with perplexity and tokens per second."""

    name: ClassVar[str | None] = "next_token"

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return {**means, "perplexity": math.exp(min(means["loss"], _LARGEST_EXPONENT))}

    def units(self, batch: Batch) -> dict[str, int]:
        return {**super().units(batch), "tokens": batch[1].numel()}


_REGRESSION_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": nn.functional.mse_loss,
    "mae": nn.functional.l1_loss,
    "huber": nn.functional.huber_loss,
}


@dataclass(frozen=True)
class Regression(Task):
    """Reports the mean absolute and the mean squared error, whichever `loss` it trains on."""

    loss: str = "mse"

    name: ClassVar[str | None] = "regression"

    def __post_init__(self) -> None:
        require_choice("loss", self.loss, _REGRESSION_LOSSES)

    def measure(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return self._compare(predict(model, batch[0]), batch[1], model.training)

    def _compare(self, outputs: Tensor, targets: Tensor, training: bool) -> dict[str, Tensor]:
        if outputs.squeeze().shape != targets.squeeze().shape:  # torch would broadcast them
            raise InputError(
                f"the outputs have shape {tuple(outputs.shape)}, and the targets "
                f"{tuple(targets.shape)}."
                + ("" if targets.is_floating_point() else " Give values as floats, not integers.")
            )
        outputs, targets = outputs.float(), targets.float().reshape(outputs.shape)
        errors = outputs.detach() - targets
        loss = _REGRESSION_LOSSES[self.loss](outputs, targets)
        return {"loss": loss, "mae": errors.abs().mean(), "mse": errors.square().mean()}
