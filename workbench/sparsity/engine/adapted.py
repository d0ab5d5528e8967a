"""Gives a Sparsifier's masks to the peft adapters on its layers, whichever of them came first."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from workbench._errors import warn
from workbench.nn.modules import adapters
from workbench.sparsity.engine import shards
from workbench.sparsity.engine.sparse_param import SparseParam


class AdapterMasks:
    def __init__(self, layers: Iterable[SparseParam]) -> None:
        self._layers = {use.module: layer for layer in layers for use in layer.uses}
        self._masked: list[Any] = []
        for layer in list(self._layers.values())[:1]:
            wrappers = adapters.adapters_in(layer.context.model).values()
            reasons = [self._mask(own, own.base_layer, adapters.objection(own)) for own in wrappers]
            _warn_of(list(filter(None, reasons)))

    def notice(self, wrapper: nn.Module, base: nn.Module) -> None:
        """peft is building an adapter around a module. What it is a variant of shows only later."""
        if base in self._layers and adapters.is_adapter(wrapper):
            reason = None if adapters.can_be_masked(wrapper) else adapters.objection(wrapper)
            _warn_of(list(filter(None, [self._mask(wrapper, base, reason)])))

    def freeze(self) -> None:
        """Without its mask, an adapter would compute something else, and merge to a dense layer."""
        for wrapper in self._masked:
            adapters.put_mask(wrapper, adapters.Mask(wrapper._mask()))

    def _mask(self, wrapper: nn.Module, base: nn.Module, reason: str | None) -> str | None:
        """Returns what to warn of."""
        if (layer := self._layers.get(base)) is None:
            return None
        if reason or layer.offloaded or shards.is_sharded(layer.parameter):
            return f"{layer.name} ({reason or 'it is sharded or offloaded'})"
        self._masked.append(wrapper)
        source = adapters.Mask(lambda: layer.ready_mask() if layer.sparse else None)
        adapters.put_mask(wrapper, source)
        return None


def _warn_of(layers: list[str]) -> None:
    if layers:
        more = f" and of {len(layers) - 1} more" * (len(layers) > 1)
        warn(
            f"the adapter of {layers[0]}{more} cannot be masked, so a merge may make the weight "
            "dense. Use plain LoRA, or merge first and prune afterwards."
        )
