"""What a method sees of a compressed layer: a tensor of the dense shape, which is never made whole.

Operators that work entry by entry are put off, and reductions go a slice at a time. Any other makes
the real tensor, if the memory budget allows. So one method serves both kinds of layer.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from workbench._internals.torch import (
    NO_TORCH_FUNCTION,
    TO_COPY,
    overload_name,
    schema,
    tree_flatten,
    tree_map_only,
    tree_unflatten,
    wrapper_tensor,
)
from workbench._scratch import tidily
from workbench.sparsity.compressed import matrices, ranking
from workbench.sparsity.compressed.matrices import Matrix, Scattered, Sliced, Space

_aten = torch.ops.aten
_FILLING = (_aten.zeros_like, _aten.ones_like, _aten.full_like, _aten.fill, _aten.zero)
# Entry by entry, though torch does not tag all their overloads as pointwise.
_BY_ENTRY = (*_FILLING, TO_COPY, _aten.copy, _aten.floor_divide, _aten.masked_fill)
_ADDING = (_aten.sum, _aten.count_nonzero)
_REPEATING = (_aten.max, _aten.min, _aten.amax, _aten.amin, _aten.any, _aten.all)
_OF_ROWS = (*_ADDING, _aten.mean, _aten.amax, _aten.amin, _aten.any, _aten.all)
_DEEPEST = 64  # operators put off; a running mean would otherwise keep every step's gradient


@dataclass
class _Memory:
    """What a tensor and its views share."""

    matrix: Matrix
    real: Tensor | None = None  # once it has been made, it is the truth

    def made(self, cause: str) -> Tensor:
        if self.real is None:
            self.real = matrices.whole_within_budget(self.matrix, cause)
            self.matrix = Sliced.of(self.matrix.space, self.real)
        return self.real


class LazyMatrix(Tensor):
    """Of the layer's shape, or flattened."""

    memory: _Memory
    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls, source: Matrix | _Memory, shape: tuple[int, ...] | None = None) -> Any:
        memory = source if isinstance(source, _Memory) else _Memory(source)
        space = memory.matrix.space
        self = wrapper_tensor(cls, shape or space.shape, memory.matrix.dtype, space.device)
        self.memory = memory
        return self

    def __init__(self, *_: Any) -> None:
        pass

    def made(self, cause: str) -> Tensor:
        return self.memory.made(cause).view(self.shape)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMatrix({self.memory.matrix.space.name}, {[*self.shape]}, {self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.made("saving a tensor").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def numpy(self, *, force: bool = False) -> Any:
        return self.made("numpy").numpy(force=force)

    def tolist(self) -> Any:
        return self.made("tolist").tolist()

    def _top(self, count: int) -> Tensor:
        """For `wb.methods.top`."""
        scores = self.memory.matrix
        if not self.is_floating_point():
            scores = matrices.mapped(Tensor.double, [scores])
        flat = self.ndim == 1
        best = ranking.highest(scores, count)[0] if flat else ranking.highest_in_rows(scores, count)
        return LazyMatrix(Scattered.of(scores.space, best), tuple(self.shape))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if func is _aten.equal.default:  # tagged as pointwise, though it gives one bool
            return first.shape == args[1].shape and bool((first == args[1]).all())
        if isinstance(first, LazyMatrix) and first.memory.real is None:
            for way in (_shared, _reduced):
                if (result := way(func, first, args[1:], kwargs)) is not None:
                    return result
        if (result := _put_off(func, args, kwargs)) is not None:
            return result
        cause = f"the method's use of {func.overloadpacket.__name__}"
        real, named = tree_map_only(LazyMatrix, lambda own: own.made(cause), (args, kwargs))
        result = func(*real, **named)
        return first if schema(func).is_mutable and result is real[0] else result


def matrix_of(tensor: Tensor, space: Space) -> Matrix:
    return tensor.memory.matrix if isinstance(tensor, LazyMatrix) else Sliced.of(space, tensor)


def _shared(func: Any, tensor: LazyMatrix, rest: Any, kwargs: Any) -> Tensor | None:
    space, shape = tensor.memory.matrix.space, tuple(tensor.shape)
    if func is _aten.clone.default:  # a write replaces the matrix, so both may have this one
        return LazyMatrix(tensor.memory.matrix, shape)
    if func in (_aten.view.default, _aten._unsafe_view.default):
        shape = tuple(torch.empty(shape, device="meta").view(rest[0]).shape)
    elif func.overloadpacket not in (_aten.detach, _aten.alias):
        return None
    return LazyMatrix(tensor.memory, shape) if shape in (space.shape, (space.size,)) else None


def _reduced(func: Any, tensor: LazyMatrix, rest: Any, kwargs: Any) -> Tensor | None:
    kind, matrix = func.overloadpacket, tensor.memory.matrix
    if kind not in (*_OF_ROWS, *_REPEATING) or schema(func).is_mutable:
        return None
    if any(isinstance(own, Tensor) for own in rest):  # as in max(a, b)
        return None
    if not rest or (len(rest) == 1 and rest[0] in (None, [])):
        if kind is _aten.mean:
            return tensor.sum(**kwargs) / tensor.numel()
        return matrices.reduced(matrix, lambda own: func(own, *rest, **kwargs), kind in _ADDING)
    if kind not in _OF_ROWS or tensor.ndim != 2 or rest[0] not in (1, -1, [1], [-1]):
        return None
    if kind is _aten.sum and isinstance(matrix, Scattered) and len(rest) == 1:
        return matrices.row_sums(matrix, **kwargs)
    slices = tidily(matrix.slices(matrix.space.height()))
    return torch.cat([func(own, *rest, **kwargs) for own in slices])


def _put_off(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    name, writes = func.overloadpacket.__name__, schema(func).is_mutable
    if writes:
        if not isinstance(args[0], LazyMatrix):
            return None
        plain = getattr(_aten, name[:-1], None) if name.endswith("_") else None
        func = getattr(plain, overload_name(func), None)
    if func is None or not (torch.Tag.pointwise in func.tags or func.overloadpacket in _BY_ENTRY):
        return None
    leaves, tree = tree_flatten((args, kwargs))
    lazy = [own for own in leaves if isinstance(own, LazyMatrix)]
    space, shape = lazy[0].memory.matrix.space, lazy[0].shape
    if len(schema(func).returns) != 1 or kwargs.get("device") not in (None, space.device):
        return None
    if any(own.memory.real is not None or own.shape != shape for own in lazy):
        return None
    operands: dict[int, Matrix] = {}
    for place, own in enumerate(leaves):
        if isinstance(own, LazyMatrix):
            operands[place] = own.memory.matrix
        elif isinstance(own, Tensor) and own.numel() == 1 and own.ndim <= len(shape):
            leaves[place] = own.clone().view([1][: own.ndim])
        elif isinstance(own, Tensor) and len(shape) == 2 and _is_line(own, space):
            operands[place] = Sliced.of(space, own.clone())
        elif isinstance(own, Tensor):
            return None
    if max(own.depth for own in operands.values()) >= _DEEPEST:
        return None
    others = [None if place in operands else own for place, own in enumerate(leaves)]
    dtype = args[0].dtype if writes else None

    def compute(*parts: Tensor) -> Tensor:
        given = dict(zip(operands, parts, strict=True))
        own, named = tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(others)], tree)
        return func(*own, **named).to(dtype=dtype)

    result = matrices.mapped(compute, list(operands.values()))
    signed = operands.get(0)
    if func is _aten.abs.default and isinstance(signed, Sliced) and isinstance(result, Sliced):
        result = replace(result, magnitude_of=signed)
    if not writes:
        return LazyMatrix(result, tuple(shape))
    args[0].memory.matrix = result
    return args[0]


def _is_line(tensor: Tensor, space: Space) -> bool:
    rows, columns = space.shape
    return tuple(tensor.shape) in ((rows, 1), (1, columns), (columns,))
