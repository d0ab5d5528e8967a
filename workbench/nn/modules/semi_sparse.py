"""Linears that prune an operand to 2:4 along both axes on every forward."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from workbench import backends
from workbench._errors import InputError
from workbench._internals.torch import forward_pre_hooks
from workbench.nn.dispatch.cache import DispatchCache
from workbench.nn.modules import reclass
from workbench.nn.modules.accelerated import decelerate
from workbench.nn.ops.config import LayerConfig
from workbench.nn.ops.layer import sparse_activation_linear, sparse_linear
from workbench.nn.ops.prune import checked_algorithm
from workbench.nn.slicing.request import Budget, Slicing, make_slicing


class RunTimeSparse(nn.Linear):
    """The base of the two layers below, which describe its arguments."""

    _stock_class = nn.Linear
    algorithm: str
    backend: str
    _slicing: Slicing | None
    _cache: DispatchCache

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        algorithm: str | None = None,
        backend: str = "auto",
        mode: str | None = None,
        factor: int = 1,
        keep_precision: bool = False,
        memory_budget: Budget = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        check_options(self, algorithm, backend)
        slicing = make_slicing(mode, factor, keep_precision, memory_budget)
        convert(self, type(self), algorithm, backend, slicing)

    @classmethod
    def from_dense(
        cls,
        linear: nn.Linear,
        algorithm: str | None = None,
        *,
        backend: str = "auto",
        **slices: Any,
    ) -> Self:
        """Makes a new layer that shares `linear`'s Parameters, and leaves `linear` as it is.

        Args:
            linear: A stock `nn.Linear`.
            algorithm, backend: As in the constructor.
            **slices: The constructor's `mode`, `factor`, `keep_precision` and `memory_budget`.
        """
        if reason := reclass.objection(linear, None):
            raise InputError(f"cannot make a {cls.__name__} of this layer: {reason}.")
        check_options(linear, algorithm, backend)
        layer = _twin(linear)
        convert(layer, cls, algorithm, backend, make_slicing(**slices))
        return layer

    def to_dense(self, semi_sparse_linear: "RunTimeSparse | None" = None) -> nn.Linear:
        """Makes a stock layer that shares the Parameters, and so has the dense, unpruned weight.

        Args:
            semi_sparse_linear: A layer to convert in place of this one, as torchao passes it.
        """
        layer = _twin(self if semi_sparse_linear is None else semi_sparse_linear)
        revert(layer)
        return layer

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_link" in state:  # its name in the first release
            state["_cache"] = state.pop("_link")
        super().__setstate__(state)

    def extra_repr(self) -> str:
        text = f"{super().extra_repr()}, algorithm={self.algorithm}, backend={self.backend}"
        plan = self._cache.describe_plan(swapped=isinstance(self, SemiSparseActivationLinear))
        return f"{text}, {plan}" if self._slicing else text

    def _config(self) -> LayerConfig:
        return LayerConfig(self.backend, self.algorithm, slicing=self._slicing, cache=self._cache)


class SemiSparseLinear(RunTimeSparse):
    """A `Linear` that prunes its weight to transposable 2:4 on every call.

    The weight itself stays dense, and gets a dense gradient. `SemiSparseLinear.from_dense(linear)`
    and `layer.to_dense()` convert from and to a stock layer that shares the Parameters.

    Args:
        in_features, out_features, bias, device, dtype: As in `nn.Linear`.
        algorithm: How the entries of each 4x4 tile are ranked: "largest_abs_values_greedy" (the
            default) by magnitude, or "largest_values_greedy" by signed value, as in torchao.
        backend: Where the products run. "auto" takes the fastest.
        mode, factor, keep_precision: Compute in slices, as `serialized_matmul` does.
        memory_budget: The most scratch space to use: bytes ("8 MB"), or a share of what is free.

    Example:
        >>> layer = wb.nn.SemiSparseLinear(8, 4, bias=False)
        >>> wb.check_mask(layer(torch.eye(8)), "2:4t"), wb.check_mask(layer.weight, "2:4t")
        (True, False)
    """

    def forward(self, input: Tensor) -> Tensor:
        return sparse_linear(input, self.weight, self.bias, self._config())


class SemiSparseActivationLinear(RunTimeSparse):
    """A `Linear` that prunes its input to transposable 2:4 on every call.

    The input is seen as (tokens, in_features), and gets a dense gradient. A tile spans four tokens,
    so a token's output depends on its neighbours. `from_dense` and `to_dense` work here too.

    Args:
        in_features, out_features, bias, device, dtype: As in `nn.Linear`.
        algorithm, backend, mode, factor, keep_precision, memory_budget: As in `SemiSparseLinear`.

    Example:
        >>> wb.nn.SemiSparseActivationLinear(8, 4)(torch.randn(16, 8)).shape
        torch.Size([16, 4])
    """

    def forward(self, input: Tensor) -> Tensor:
        return sparse_activation_linear(input, self.weight, self.bias, self._config())


def check_options(linear: nn.Linear, algorithm: str | None, backend: str) -> None:
    checked_algorithm(algorithm)
    if backend != "auto":
        backends.resolve(backend, linear.weight.device)


def convert(
    layer: nn.Linear,
    cls: type[RunTimeSparse],
    algorithm: str | None,
    backend: str,
    slicing: Slicing | None,
) -> None:
    decelerate(layer)
    reclass.specialise(layer, cls)
    vars(layer).update(algorithm=checked_algorithm(algorithm), backend=backend)
    vars(layer).update(_slicing=slicing, _cache=DispatchCache())
    if _keep_parent_unfused not in forward_pre_hooks(layer).values():
        layer.register_forward_pre_hook(_keep_parent_unfused)


def revert(layer: RunTimeSparse) -> None:
    for key, hook in list(forward_pre_hooks(layer).items()):
        if hook is _keep_parent_unfused:
            del forward_pre_hooks(layer)[key]
    for name in ("algorithm", "backend", "_slicing", "_cache"):
        vars(layer).pop(name, None)
    reclass.restore(layer)


def _keep_parent_unfused(module: nn.Module, arguments: tuple[Any, ...]) -> None:
    """In evaluation, TransformerEncoderLayer reads its children's weights (ours is dense) and never
    calls them, unless one of them has a hook."""


def _twin(module: nn.Module) -> Any:
    """A second module with the same Parameters, and its own tables of them and of hooks."""
    twin = object.__new__(type(module))
    for key, value in vars(module).items():
        vars(twin)[key] = copy.copy(value) if isinstance(value, dict | set) else value
    return twin
