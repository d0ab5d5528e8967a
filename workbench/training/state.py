"""The parts of a trainer's checkpoint that take more than a `state_dict` and its load."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from workbench._errors import InputError, name_of
from workbench.nn.modules.adapters import plain_name
from workbench.sparsity.engine import saved, shards
from workbench.training.lora import load_adapters, split_state


def of_model(model: nn.Module, with_lora: bool) -> dict[str, Any]:
    if not with_lora:
        return {"model": model.state_dict()}
    return dict(zip(("model", "adapters"), split_state(model), strict=True))


def load_model(model: nn.Module, checkpoint: Mapping[str, Any]) -> None:
    weights = model.state_dict()
    if "adapters" in checkpoint:
        saved = checkpoint["model"]
        model.load_state_dict(
            {key: saved.get(plain_name(key), own) for key, own in weights.items()}
        )
        return load_adapters(model, checkpoint["adapters"])
    model.load_state_dict({k: _split_like(v, weights[k]) for k, v in checkpoint["model"].items()})


def of_optimizer(optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    names = [name for group in _names(optimizer, model) for name in group]
    return {"optimizer": optimizer.state_dict(), "parameter_names": names}


def load_optimizer(optimizer: Optimizer, model: nn.Module, checkpoint: Mapping[str, Any]) -> None:
    """By name, because a bias that shrinking has added comes last in the optimizer that saw it."""
    state, groups = checkpoint["optimizer"], _names(optimizer, model)
    order = checkpoint.get("parameter_names") or [name for group in groups for name in group]
    index = {name: number for number, name in enumerate(order)}
    parameters = dict(model.named_parameters())
    moments = {
        number: {key: _split_like(value, parameters[order[number]]) for key, value in own.items()}
        for number, own in state["state"].items()
    }
    options = [
        {**own, "params": [index[name] for name in names]}
        for own, names in zip(state["param_groups"], groups, strict=True)
    ]
    optimizer.load_state_dict({**state, "state": moments, "param_groups": options})


def of_users_code(task: Any, callbacks: Iterable[Any]) -> dict[str, Any]:
    states = [(name_of(own), _own_state(own)) for own in callbacks if hasattr(own, "state_dict")]
    return {"task": _own_state(task) if hasattr(task, "state_dict") else None, "callbacks": states}


def load_users_code(task: Any, callbacks: Iterable[Any], checkpoint: Mapping[str, Any]) -> None:
    if (own := checkpoint.get("task")) is not None:
        task.load_state_dict(own)
    unloaded = [own for own in callbacks if hasattr(own, "state_dict")]
    for name, own in checkpoint.get("callbacks", []):
        callback = next((c for c in unloaded if name_of(c) == name), None)
        if callback is None:
            raise InputError(f"the checkpoint has the state of the callback {name}: give it again.")
        unloaded.remove(callback)
        callback.load_state_dict(own)


def _own_state(thing: Any) -> Any:
    return saved.copied(thing.state_dict(), f"the state of {name_of(thing)}")


def _names(optimizer: Optimizer, model: nn.Module) -> list[list[str]]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [[names[own] for own in group["params"]] for group in optimizer.param_groups]


def _split_like(value: Any, like: Any) -> Any:
    fits = isinstance(value, Tensor) and shards.is_sharded(like) and value.shape == like.shape
    return shards.distributed_like(value, like) if fits else value
