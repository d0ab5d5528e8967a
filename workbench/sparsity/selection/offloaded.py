"""The weights of a model that accelerate has offloaded.

Its modules hold empty parameters, and a hook fetches their values for each call. Each such weight
gets a parameter on the host, which is what is pruned, and which the hook fetches from then on. One
that was on the disk is copied to a temporary file, since its own file may be the user's checkpoint.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench import _scratch
from workbench._internals.huggingface import offloading_hook


class Offloaded(NamedTuple):
    parameter: nn.Parameter
    device: torch.device  # where the model computes with it


class _Overlay(Mapping[str, Tensor]):
    def __init__(self, below: Mapping[str, Tensor]) -> None:
        self.below, self.own = below, dict[str, nn.Parameter]()
        self.tied: set[str] = set()  # save_pretrained needs these in memory of their own

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.own:
            return self.below[name]
        values = _scratch.touch(self.own[name].detach())
        return values.clone() if name in self.tied else values

    def __iter__(self) -> Iterator[str]:
        return iter(self.below)

    def __len__(self) -> int:
        return len(self.below)


def weights_of(model: nn.Module) -> dict[str, Offloaded]:
    """Those of two or more dimensions, by name. Tied ones share a parameter."""
    places = dict(_places(model))
    ties = {
        f"{prefix}.{name}".lstrip("."): f"{prefix}.{source}".lstrip(".")
        for prefix, module in (model.named_modules() if places else ())
        for name, source in getattr(module, "all_tied_weights_keys", {}).items()
    }
    arena, by_address = _scratch.Arena(), dict[Any, nn.Parameter]()

    def on_host(name: str) -> nn.Parameter:
        if name not in places:
            return model.get_parameter(name)
        hook, key = places[name]
        if not isinstance(hook.weights_map, _Overlay):
            hook.weights_map = _Overlay(hook.weights_map)
        overlay = hook.weights_map
        if key not in overlay.own:
            overlay.own[key] = on_host(ties[name]) if name in ties else fetch(name, overlay, key)
            overlay.tied |= {key} if name in ties else set()
        return overlay.own[key]

    def fetch(name: str, overlay: _Overlay, key: str) -> nn.Parameter:
        values, dtype = overlay[key].detach(), model.get_parameter(name).dtype
        in_memory = values.is_set_to(overlay[key])  # the disk gives new memory each time
        if not in_memory:
            return nn.Parameter(arena.copy_of(values.to(dtype)), requires_grad=False)
        own = nn.Parameter(values.to(dtype), requires_grad=False)
        return by_address.setdefault((values.data_ptr(), values.shape), own)

    return {
        name: Offloaded(on_host(name), torch.device(hook.execution_device))
        for name, (hook, _) in places.items()
    }


def _places(model: nn.Module) -> Iterator[tuple[str, tuple[Any, str]]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        if hook := offloading_hook(module):
            for key, parameter in module.named_parameters(recurse=hook.place_submodules):
                if parameter.is_meta and parameter.ndim >= 2 and parameter.numel():
                    yield f"{prefix}.{key}".lstrip("."), (hook, key)
