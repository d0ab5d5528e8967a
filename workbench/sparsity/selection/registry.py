"""Which parameters of each kind of layer can be pruned, and how each is seen as a matrix.

A layout turns a tensor of the parameter's shape into a view that is a stack (patterns/_stack.py).
Subclasses inherit their base class's entry.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from workbench._errors import InputError, name_of
from workbench._internals.torch import ConvNd
from workbench.patterns import NM
from workbench.patterns._stack import as_stack, from_rows, rows

Layout = Callable[[Tensor], Tensor]
PruningFunc = Callable[[Tensor, int, int, str, str], Any]

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


class Entry(NamedTuple):
    kind: type | str  # a class, or its name without case and underscores
    pruning_func: PruningFunc | None


_added: list[Entry] = []  # the latest first
_lock = threading.Lock()


def add_supported_layer(
    layer: str | type[nn.Module] | nn.Module, pruning_func: PruningFunc | None = None
) -> None:
    """Has `wb.sparsify` prune the weights of a class of layer, and of its subclasses.

    Args:
        layer: The class, an instance of it, or its name in CamelCase or snake_case. Each of its own
            parameters of two or more dimensions is taken as `(outputs, reduction, *kernel)`.
        pruning_func: `function(weight, m, n, algorithm, param_name)`, in place of the usual
            pruning. It gets a CPU copy of the weight as an (outputs, reduction) matrix, and returns
            `(pruned, mask)`.

    Example:
        >>> wb.add_supported_layer(nn.Bilinear)
        >>> wb.sparsify(nn.Bilinear(8, 8, 4)).report()["weight"].sparsity
        0.5
    """
    kind: Any = type(layer) if isinstance(layer, nn.Module) else layer
    if isinstance(kind, str):
        if not kind.isidentifier():
            raise InputError(f"{kind!r} is not the name of a class, such as 'MyLayer'.")
        kind = _folded(kind)
    elif not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise TypeError(
            f"layer must be a subclass of torch.nn.Module, an instance of one or its name, "
            f"not {layer!r}."
        )
    if pruning_func is not None and not callable(pruning_func):
        raise TypeError(f"pruning_func must be a function or None, not {pruning_func!r}.")
    with _lock:
        _added[:] = [Entry(kind, pruning_func), *(entry for entry in _added if entry.kind != kind)]


def added(module: nn.Module) -> Entry | None:
    """The latest registration of the module's nearest class that has one."""
    with _lock:
        entries = list(_added)
    kinds = ((cls, _folded(cls.__name__)) for cls in type(module).__mro__)
    return next((entry for kind in kinds for entry in entries if entry.kind in kind), None)


def _folded(name: str) -> str:
    return name.replace("_", "").lower()


def _recurrent(module: nn.Module, own: list[str]) -> dict[str, Layout]:
    return {name: as_stack for name in own if name.startswith("weight_")}


# For each kind, the layouts of a module that has parameters of these names.
_STOCK: dict[type, Callable[[Any, list[str]], dict[str, Layout]]] = {
    nn.Linear: lambda module, own: {"weight": as_stack},
    ConvNd: lambda module, own: {
        "weight": functools.partial(_convolution, module.groups, module.transposed)
    },
    nn.MultiheadAttention: lambda module, own: {
        name: as_stack for name in own if name.endswith("proj_weight")
    },
    nn.RNNBase: _recurrent,
    nn.RNNCellBase: _recurrent,
}


def layouts(module: nn.Module, requested: bool = False) -> dict[str, Layout]:
    """The module's own prunable weights, by attribute name. An embedding's must be `requested`."""
    own = [name for name, _ in module.named_parameters(recurse=False)]
    for cls, of_module in _STOCK.items():
        if isinstance(module, cls):
            return of_module(module, own)
    if any(cls.__name__ == "Conv1D" for cls in type(module).__mro__) and "weight" in own:
        return {"weight": Tensor.t}  # Hugging Face's GPT-2 stores (in, out)
    if not added(module) and (of_experts := _of_experts(module)):
        return of_experts
    if added(module) or (requested and isinstance(module, EMBEDDINGS)):
        return dict.fromkeys(own, as_stack)
    return {}


def _experts(weight: Tensor) -> Tensor:
    return weight


def _transposed_experts(weight: Tensor) -> Tensor:
    return weight.mT


OF_EXPERTS = (_experts, _transposed_experts)
# Those of transformers' mixtures that do not say themselves whether they store (in, out).
_IS_TRANSPOSED = {"Llama4TextExperts": True, "JetMoeParallelExperts": False}


def _of_experts(module: nn.Module) -> dict[str, Layout]:
    """A mixture of experts that holds each projection as one (experts, out, in) parameter."""
    transposed = getattr(module, "is_transposed", _IS_TRANSPOSED.get(type(module).__name__))
    if not isinstance(transposed, bool):
        return {}
    own = module.named_parameters(recurse=False)
    return {name: OF_EXPERTS[transposed] for name, weight in own if weight.ndim == 3}


def kinds() -> list[str]:
    """The name of every class that is registered, and of each of torch's that `layouts` knows."""
    stock = [
        name
        for name in nn.modules.__all__
        if isinstance(cls := getattr(nn, name), type)
        and issubclass(cls, (*_STOCK, *EMBEDDINGS))
        and not name.startswith("Lazy")  # which becomes its namesake
        and not name.endswith("Base")
    ]
    with _lock:
        own = [
            entry.kind if isinstance(entry.kind, str) else entry.kind.__name__ for entry in _added
        ]
    return [*stock, "Conv1D", *own]


def _convolution(groups: int, transposed: bool, weight: Tensor) -> Tensor:
    """One (output channels, input channels) matrix for each group and kernel position."""
    return weight.unflatten(0, (groups, -1)).movedim((1, 2), (-1, -2) if transposed else (-2, -1))


def orientation(layout: Layout) -> tuple[int, bool]:
    """(groups, transposed): all that it takes to store a layout. A mixture's has 0 groups."""
    if layout in OF_EXPERTS:
        return 0, layout is _transposed_experts
    return layout.args if isinstance(layout, functools.partial) else (1, layout is Tensor.t)


def reduction_axis(layout: Layout) -> int:
    """Of the parameter."""
    groups, transposed = orientation(layout)
    return (1 if groups else 2) - transposed


def as_matrix(weight: Tensor, groups: int, transposed: bool) -> Tensor:
    """(outputs, reduction), with a convolution's input channels last."""
    stack = _convolution(groups, transposed, weight) if groups else OF_EXPERTS[transposed](weight)
    return rows(stack, channels_last=True)


def call_pruning_func(
    function: PruningFunc, stack: Tensor, pattern: NM, name: str
) -> tuple[Tensor, Tensor]:
    """The pruned values and the mask, as stacks. The function may write to what it is given."""
    matrix = rows(stack, channels_last=True)
    given = matrix.to("cpu", copy=True, memory_format=torch.contiguous_format)
    result = function(given, pattern.m, pattern.n, pattern.algorithm, name)
    wanted = f"pruning_func {name_of(function)} must return (pruned, mask) for {name}"
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise InputError(f"{wanted}, not a {type(result).__name__}.")
    pruned, mask = (as_tensor(part, wanted, matrix.shape) for part in result)
    return (
        from_rows(pruned.to(stack.device, stack.dtype), stack.shape, channels_last=True),
        from_rows((mask != 0).to(stack.device), stack.shape, channels_last=True),
    )


def as_tensor(given: Any, wanted: str, shape: torch.Size) -> Tensor:
    """A user's tensor or array, of any dtype and strides."""
    if isinstance(given, np.ndarray) and given.dtype.kind in "biuf":
        given = torch.from_numpy(given.astype(np.float64))  # torch lacks some of NumPy's types
    if not isinstance(given, Tensor):
        raise InputError(f"{wanted}, as tensors or numeric arrays, not a {type(given).__name__}.")
    if given.shape != shape:
        raise InputError(f"{wanted}, of shape {tuple(shape)}, not {tuple(given.shape)}.")
    return given.detach()
