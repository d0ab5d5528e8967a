"""`semi_structured_sparsify`: a tensor that takes its matrix products on a sparse kernel."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from workbench import backends
from workbench._errors import InputError
from workbench._internals.torch import DisableTorchFunctionSubclass
from workbench.backends import rules
from workbench.nn.dispatch.cache import UNCACHED
from workbench.nn.ops.config import LayerConfig
from workbench.nn.ops.layer import sparse_activation_linear, sparse_linear, sparsify_rows
from workbench.nn.ops.prune import checked_algorithm

_MATRIX_PRODUCTS = (torch.mm, torch.matmul, Tensor.mm, Tensor.matmul, Tensor.__matmul__)


def semi_structured_sparsify(
    x: Tensor, algo: str | None = None, backend: str = "auto", *, algorithm: str | None = None
) -> Tensor:
    """Prunes a tensor to transposable 2:4, with a straight-through gradient.

    Args:
        x: A floating-point tensor, seen as (tokens, features).
        algorithm, algo: As in `SemiSparseLinear`. Give one of the two; `algo` is torchao's name.
        backend: Where the result's matrix products run.

    Returns:
        A tensor that holds the zeros, so any operation works on it. It takes the sparse kernel as
        either operand of `F.linear`, and as the left one of `@`, `matmul` or `mm` with a matrix.

    Example:
        >>> sparse = wb.nn.semi_structured_sparsify(torch.randn(4, 8))
        >>> wb.check_mask(sparse @ torch.eye(8), "2:4t")
        True
    """
    if not isinstance(x, Tensor) or x.ndim == 0 or not x.is_floating_point():
        raise InputError(f"expected a floating-point tensor with a dimension or more, not {x!r}.")
    if algo and algorithm and algo != algorithm:
        raise InputError(f"algo={algo!r} contradicts algorithm={algorithm!r}. Give one of them.")
    backends.check_name(backend)
    pruned = sparsify_rows(_plain(x), checked_algorithm(algo or algorithm), backend)
    return pruned.as_subclass(_CLASSES[backend])


class SemiSparseTensor(Tensor):
    """Every operation on it returns a plain tensor."""

    _backend: ClassVar[str]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(_plain(self.detach()), memo).requires_grad_(self.requires_grad)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            if func is nn.functional.linear:
                return _linear(*args, **kwargs)
            if func in _MATRIX_PRODUCTS and not kwargs and _is_sparse_by_matrix(func, *args):
                return _linear(args[0], _plain(args[1]).T)
            if func is Tensor.to_dense:
                return _plain(args[0])
            return func(*args, **kwargs)


def _is_sparse_by_matrix(func: Callable[..., Any], left: Any, right: Any) -> bool:
    both = isinstance(left, SemiSparseTensor) and isinstance(right, Tensor)
    return both and right.ndim == 2 and (left.ndim == 2 or func not in (torch.mm, Tensor.mm))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    operands = _plain(input), _plain(weight), None if bias is None else _plain(bias)
    for tensor, product in ((input, sparse_activation_linear), (weight, sparse_linear)):
        if isinstance(tensor, SemiSparseTensor):
            # The cache is named, since torch 2.11's compiler cannot trace it as a default.
            config = LayerConfig(type(tensor)._backend, rules.HELD_BOTH_WAYS, cache=UNCACHED)
            return product(*operands, config)
    return nn.functional.linear(*operands)


def _plain(tensor: Tensor) -> Tensor:
    with DisableTorchFunctionSubclass():
        return tensor.view_as(tensor) if isinstance(tensor, SemiSparseTensor) else tensor


# A class for each back end, since a compiler does not follow an attribute of the tensor itself.
_CLASSES: dict[str, Any] = {
    name: type(f"SemiSparseTensor_{name}", (SemiSparseTensor,), {"_backend": name})
    for name in backends.NAMES
}
globals().update({cls.__name__: cls for cls in _CLASSES.values()})  # where pickle looks for them
