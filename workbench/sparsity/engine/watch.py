"""Knows the live Sparsifiers, and notices what would train past their masks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from workbench._errors import warn
from workbench._internals.torch import parameter_table
from workbench.sparsity.engine.updater import MaskUpdater, require_same_parameter

if TYPE_CHECKING:
    from workbench.sparsity.sparsifier import Sparsifier

# For each Sparsifier, the optimizers that it has met; None if it has no mask to hold in training.
_live: WeakKeyDictionary[Sparsifier, WeakSet[Optimizer] | None] = WeakKeyDictionary()
_global_hook: list[RemovableHandle] = []
_wrapping_hook: list[RemovableHandle] = []


def add(sparsifier: Sparsifier, optimizers: Sequence[Optimizer]) -> None:
    _live[sparsifier] = WeakSet(optimizers) if optimizers else None
    if not _wrapping_hook:
        _wrapping_hook.append(register_module_module_registration_hook(_notice_adapter))
    if optimizers and not _global_hook:
        _global_hook.append(register_optimizer_step_pre_hook(torch.compiler.disable(_inspect)))


def remove(sparsifier: Sparsifier) -> None:
    del _live[sparsifier]
    if not _live:
        _wrapping_hook.pop().remove()
    if _global_hook and all(met is None for met in _live.values()):
        _global_hook.pop().remove()


def holding(parameters: Iterable[nn.Parameter]) -> list[Sparsifier]:
    """The Sparsifiers that hold any of these."""
    ids = set(map(id, parameters))
    return [s for s in _live if any(id(layer.parameter) in ids for layer in s._layers.values())]


def updater_of(optimizer: Optimizer) -> MaskUpdater | None:
    updaters = (updater for sparsifier in _live for updater in sparsifier._updaters)
    return next((own for own in updaters if own.layers[0].optimizer() is optimizer), None)


def parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _notice_adapter(parent: nn.Module, name: str, child: nn.Module) -> None:
    for sparsifier in list(_live) if name == "base_layer" else ():
        sparsifier._adapters.notice(parent, child)


def _inspect(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for sparsifier, met in list(_live.items()):
        if met is None or optimizer in met:
            continue
        ids = parameter_ids(optimizer)
        for layer in sparsifier._layers.values():
            use = layer.uses[0]
            if id(parameter_table(use.module).get(use.attribute)) in ids:
                require_same_parameter(layer)
                # Inside one of ours, it is an optimizer that ours wraps.
                if not any(updater._unmasked for updater in sparsifier._updaters):
                    warn(
                        f"{layer.name} is being updated by a {type(optimizer).__name__} that "
                        "wb.sparsify was not given, so its mask is not kept up. Call wb.sparsify "
                        "again with this optimizer, or finalize() first."
                    )
                break
        met.add(optimizer)
