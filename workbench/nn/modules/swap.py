"""Turns a model's Linears into run-time 2:4 layers and back, in place."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from workbench._errors import InputError, require_choice, require_type
from workbench.nn.modules import reclass
from workbench.nn.modules.semi_sparse import RunTimeSparse, check_options, convert, revert
from workbench.nn.slicing.request import make_slicing

Model = TypeVar("Model", bound=nn.Module)


def swap_linear_with_semi_sparse_linear(
    model: Model,
    config: Mapping[str, type[RunTimeSparse]],
    algorithm: str | None = None,
    *,
    backend: str = "auto",
    **slices: Any,
) -> Model:
    """Turns the named Linears into run-time 2:4 layers, in place, and returns the model.

    Modules, Parameters and hooks stay the same objects, so an existing optimizer goes on working.
    If any entry is refused, nothing is changed.

    Args:
        model: The model to change. Its own name is "".
        config: For each module's name, `SemiSparseLinear` or `SemiSparseActivationLinear`.
        algorithm, backend: As in `SemiSparseLinear`.
        **slices: Its `mode`, `factor`, `keep_precision` and `memory_budget`.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
        >>> _ = wb.nn.swap_linear_with_semi_sparse_linear(model, {"0": wb.nn.SemiSparseLinear})
        >>> [type(layer).__name__ for layer in model]
        ['SemiSparseLinear', 'Linear']
    """
    slicing = make_slicing(**slices)
    require_type("config", config, Mapping, "a mapping from module name to class")
    if not config:
        raise InputError("config is empty, so no layer would be swapped.")
    modules = dict(model.named_modules(remove_duplicate=False))
    linears = {name: m for name, m in modules.items() if isinstance(m, nn.Linear)}
    for name, cls in config.items():
        if name in modules and name not in linears:
            raise InputError(
                f"cannot swap {name!r}: it is a {type(modules[name]).__name__}, not a Linear."
            )
        require_choice("layer", name, linears)
        if not (isinstance(cls, type) and issubclass(cls, RunTimeSparse)):
            raise InputError(
                f"config[{name!r}] must be SemiSparseLinear, SemiSparseActivationLinear or a "
                f"subclass, not {cls!r}."
            )
        if reason := reclass.objection(linears[name], modules[name.rpartition(".")[0]]):
            raise InputError(f"cannot swap {name!r}: {reason}. wb.sparsify can prune such a layer.")
        check_options(linears[name], algorithm, backend)
    for name, cls in config.items():
        convert(linears[name], cls, algorithm, backend, slicing)
    return model


def swap_semi_sparse_linear_with_linear(model: Model) -> Model:
    """Turns every run-time 2:4 layer back into a stock one, in place, and returns the model.

    Args:
        model: The model to change. Its weights stay dense, and are no longer pruned.

    Example:
        >>> wb.nn.swap_semi_sparse_linear_with_linear(wb.nn.SemiSparseLinear(8, 4))
        Linear(in_features=8, out_features=4, bias=True)
    """
    for module in model.modules():
        if isinstance(module, RunTimeSparse):
            revert(module)
    return model
