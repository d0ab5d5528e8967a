"""Squared ReLU, whose outputs are mostly zero and so lose little to 2:4. Haziza et al. 2025."""

import torch
from torch import Tensor, nn

from workbench import backends
from workbench._internals.torch import is_transformed
from workbench.backends.cuda.tensor_cores import vouch
from workbench.nn.modes import is_traced
from workbench.patterns import NM


def squared_relu(x: Tensor, keep_2_of_4: bool = False, backend: str = "auto") -> Tensor:
    """The groups run along the features, so that no token depends on another."""
    positive = x.relu()
    if keep_2_of_4:
        positive = torch.where(_largest_2_of_4(positive.detach(), backend), positive, 0)
    squared = positive.square()
    on_tensor_cores = keep_2_of_4 and backends.on_tensor_cores(backend, x.device)
    if on_tensor_cores and not (is_traced(x) or is_transformed()):
        vouch(squared)
    return squared


def expect_sparse_input(layer: nn.Linear) -> None:
    """Has a Sparsifier skip the zeros of the layer's 2:4 input, whenever its weight is dense."""
    vars(layer)["_has_2to4_input"] = True


def has_sparse_input(layer: nn.Module) -> bool:
    return "_has_2to4_input" in vars(layer)


def name_input_backend(layer: nn.Module, backend: str) -> None:
    if has_sparse_input(layer):
        vars(layer)["_has_2to4_input"] = backend


def input_backend(layer: nn.Module) -> str:
    """The back end that is to make the layer's input 2:4."""
    named = vars(layer).get("_has_2to4_input")
    return named if isinstance(named, str) else "auto"


@torch.library.custom_op("workbench::largest_2_of_4", mutates_args=())
def _largest_2_of_4(x: Tensor, backend: str = "auto") -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return backends.resolve(backend, x.device).choose(rows, NM(2, 4)).view(x.shape)


_largest_2_of_4.register_fake(lambda x, backend="auto": x.new_empty(x.shape, dtype=torch.bool))
