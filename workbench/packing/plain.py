"""A model and a `state_dict` that need none of our code."""

import copy
from pathlib import Path

import torch
from torch import Tensor, nn

from workbench._errors import InputError
from workbench.nn import SemiSparseActivationLinear, swap_semi_sparse_linear_with_linear
from workbench.nn.modules.accelerated import decelerate
from workbench.packing.state import checked_state, effective_state, ties
from workbench.sparsity.engine import shards


def stock_copy(model: nn.Module) -> nn.Module:
    """A copy that is made of stock modules, and has the effective weights."""
    if any(map(shards.is_sharded, checked_state(model).values())):
        raise InputError(
            "the model is sharded. Save it with wb.save_packed, load that into a whole model, and "
            "export that one."
        )
    for name, module in model.named_modules():
        if isinstance(module, SemiSparseActivationLinear):
            raise InputError(
                f"{name or 'the model'} prunes its input, which no stock module does. "
                "wb.save_packed can save its weights."
            )
    stock = swap_semi_sparse_linear_with_linear(copy.deepcopy(model))
    for module in stock.modules():
        decelerate(module)
    stock.load_state_dict(effective_state(model))
    return stock


def save_state_dict(model: nn.Module, path: Path) -> None:
    """On the CPU, so that it loads on any machine, with tied weights stored once."""
    state: dict[str, Tensor] = model.state_dict()
    tied = ties(state)
    for key, tensor in state.items():
        state[key] = state[tied[key]] if key in tied else tensor.cpu()
    torch.save(state, path)


def load_state_dict(path: Path, model: nn.Module) -> nn.Module:
    model.load_state_dict(torch.load(path, weights_only=True), strict=True)
    return model
