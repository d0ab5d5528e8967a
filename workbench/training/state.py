"""All that an experiment needs to go on as if it had never stopped."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from workbench._errors import InputError, name_of
from workbench.sparsity.engine import saved, shards
from workbench.surgery.resize import structure
from workbench.training.experiment import Experiment
from workbench.training.learner import Learner
from workbench.training.runtime import randomness


def capture(experiment: Experiment) -> dict[str, Any]:
    """Every rank must call this."""
    learner = experiment.learner
    leaders, *others = experiment.ranks.gather(randomness.state(experiment.hardware))
    with shards.gathering_on_host():
        sparsifier = experiment.sparsifier.state_dict()
    return {
        "model": learner.model.state_dict(),
        "structure": structure(learner.model),
        "optimizer": learner.optimizer.state_dict(),
        "parameter_names": [name for group in _names(learner) for name in group],
        "sparsifier": sparsifier,
        "scaler": learner.scaler.state_dict(),
        "precision": experiment.hardware.precision,
        "first_masks": experiment.first_masks,
        "task": _own_state(experiment.task),
        "callbacks": [(name_of(own), _own_state(own)) for own in _with_state(experiment)],
        "other_ranks": others,
        **leaders,
    }


def restore(experiment: Experiment, checkpoint: Mapping[str, Any]) -> None:
    """From whole tensors, whatever the number of ranks. Keys read with a default may be missing."""
    learner, rank = experiment.learner, experiment.ranks.rank
    weights = learner.model.state_dict()
    learner.model.load_state_dict(
        {key: _split_like(value, weights[key]) for key, value in checkpoint["model"].items()}
    )
    _restore_optimizer(learner, checkpoint)
    experiment.sparsifier.load_state_dict(checkpoint["sparsifier"])
    if scaler := checkpoint.get("scaler"):
        learner.scaler.load_state_dict(scaler)
    if (own := checkpoint.get("task")) is not None:
        task: Any = experiment.task
        task.load_state_dict(own)
    callbacks = _with_state(experiment)
    for name, own in checkpoint.get("callbacks", []):
        callback = next((c for c in callbacks if name_of(c) == name), None)
        if callback is None:
            raise InputError(f"the checkpoint has the state of the callback {name}: give it again.")
        callbacks.remove(callback)
        callback.load_state_dict(own)
    generators = [checkpoint, *checkpoint.get("other_ranks", [])]
    if rank < len(generators):
        randomness.load(experiment.hardware, generators[rank])
    else:
        randomness.seed_rank(experiment.settings.seed, rank, checkpoint["step"])


def _restore_optimizer(learner: Learner, checkpoint: Mapping[str, Any]) -> None:
    """By name, because a bias that shrinking has added comes last in the optimizer that saw it."""
    state, groups = checkpoint["optimizer"], _names(learner)
    order = checkpoint.get("parameter_names") or [name for group in groups for name in group]
    index = {name: number for number, name in enumerate(order)}
    parameters = dict(learner.model.named_parameters())
    moments = {
        number: {key: _split_like(value, parameters[order[number]]) for key, value in own.items()}
        for number, own in state["state"].items()
    }
    options = [
        {**own, "params": [index[name] for name in names]}
        for own, names in zip(state["param_groups"], groups, strict=True)
    ]
    learner.optimizer.load_state_dict({**state, "state": moments, "param_groups": options})


def _names(learner: Learner) -> list[list[str]]:
    names = {parameter: name for name, parameter in learner.model.named_parameters()}
    return [[names[own] for own in group["params"]] for group in learner.optimizer.param_groups]


def _split_like(value: Any, like: Any) -> Any:
    fits = isinstance(value, Tensor) and shards.is_sharded(like) and value.shape == like.shape
    return shards.distributed_like(value, like) if fits else value


def _with_state(experiment: Experiment) -> list[Any]:
    return [own for own in experiment.callbacks if hasattr(own, "state_dict")]


def _own_state(thing: Any) -> Any:
    if not hasattr(thing, "state_dict"):
        return None
    return saved.copied(thing.state_dict(), f"the state of {name_of(thing)}")
