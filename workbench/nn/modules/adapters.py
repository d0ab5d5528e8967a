"""peft's LoRA layers on a pruned weight. They compute with (W + BA) times the mask.

The mask is put on the update where peft makes it, so that peft's own merge keeps the pattern.
"""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from workbench._errors import InputError, warn
from workbench.nn.modules import reclass


class Mask:
    """Follows a Sparsifier's mask. A copy or a pickle keeps the mask of that moment."""

    def __init__(self, source: Callable[[], Tensor | None] | Tensor | None) -> None:
        self._source = source

    def __call__(self) -> Tensor | None:
        return self._source() if callable(self._source) else self._source

    def __reduce__(self) -> tuple[Any, ...]:
        return Mask, (self(),)


class MaskedLora(nn.Module):
    _mask: Mask

    def get_delta_weight(self: Any, adapter: str) -> Tensor:
        delta, mask = self._stock_class.get_delta_weight(self, adapter), self._mask()
        return delta if mask is None else torch.where(mask.to(delta.device), delta, 0)

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        idle = self.disable_adapters or self.merged or self._mask() is None
        if not idle and (reason := objection(self)):
            warn(f"{reason}, so it adds a dense update to a pruned weight.")
        if idle or reason:
            return self._stock_class.forward(self, x, *args, **kwargs)
        if kwargs.pop("adapter_names", None) is not None:
            raise InputError("on a pruned weight, a whole batch must use the same adapters.")
        base, dropped = self.base_layer, []
        weight = base.weight
        for name in (own for own in self.active_adapters if own in self.lora_A):
            delta, dropout = self.get_delta_weight(name), self.lora_dropout[name]
            if dropout.training and getattr(dropout, "p", 0):  # which only the update's input gets
                dropped.append((delta.to(weight.dtype), dropout))
            else:
                weight = (weight + delta).to(weight.dtype)  # rounded as a merge would
        y = torch.func.functional_call(base, {"weight": weight}, (x, *args), kwargs)
        for delta, dropout in dropped:
            bias = {} if base.bias is None else {"bias": torch.zeros_like(base.bias)}
            y = y + torch.func.functional_call(base, {"weight": delta, **bias}, (dropout(x),))
        return y


def is_adapter(module: nn.Module) -> bool:
    """Whether it is one of peft's wrappers around a layer."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return tuners is not None and isinstance(module, tuners.BaseTunerLayer)


def adapters_in(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if is_adapter(module)}


def can_be_masked(module: nn.Module) -> bool:
    from peft.tuners.lora import layer as lora

    return reclass.stock_class(module) in (lora.Linear, lora.Conv1d, lora.Conv2d, lora.Conv3d)


def objection(module: Any) -> str | None:
    """Why no mask can be put on this adapter, if none can."""
    if not can_be_masked(module):
        kind = reclass.stock_class(module)
        return f"{kind.__module__}.{kind.__name__} is not LoRA on a Linear or a convolution"
    if module.lora_variant or any(module.lora_bias.values()):
        return "the adapter is a variant of LoRA, such as DoRA, or has a bias"
    return "the convolution is grouped" if getattr(module.base_layer, "groups", 1) > 1 else None


def put_mask(module: nn.Module, mask: Mask) -> None:
    reclass.specialise(module, MaskedLora)
    vars(module)["_mask"] = mask


def parameter_ids(model: nn.Module) -> set[int]:
    """Of the adapters, and of the modules that peft trains whole beside them."""
    found: set[int] = set()
    for module in model.modules():
        if hasattr(type(module), "adapter_layer_names"):
            base = module.get_base_layer().parameters() if is_adapter(module) else ()  # type: ignore[operator]
            found |= set(map(id, module.parameters())) - set(map(id, base))
    return found


def plain_name(name: str) -> str:
    """As it was before peft wrapped the model."""
    return re.sub(r"\bbase_model\.model\.|\.base_layer\b", "", name)


@contextlib.contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in adapters_in(model).values():
            stack.enter_context(mock.patch.object(module, "forward", module.base_layer.__call__))
        yield


def merged(
    state: Mapping[str, Tensor], adapters: Mapping[str, Any], masks: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The weights that a model with these adapters computes with. See training/lora.py."""
    state = dict(state)
    for name, own in adapters.items():
        weight, delta = state[name], own["b"].flatten(1) @ own["a"].flatten(1) * own["scale"]
        delta = delta.T if own["transposed"] else delta.view(weight.shape)
        if name in masks:
            delta = torch.where(masks[name].to(delta.device), delta, 0)
        state[name] = (weight + delta).to(weight.dtype)
    return state


def unmask(module: nn.Module) -> None:
    if isinstance(module, MaskedLora):
        reclass.restore(module)
        del module._mask
