"""Takes layers through their schedule, one optimizer step at a time."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench._errors import TrainingError, warn
from workbench.sparsity import placement, shards, statistics
from workbench.sparsity.layer import Layer
from workbench.sparsity.methods import Method
from workbench.sparsity.schedules import Timeline


@dataclass
class Driver:
    """There is one for each optimizer, with the layers that it updates."""

    layers: list[Layer]
    method: Method
    timeline: Timeline
    backend: str
    given_masks: Mapping[str, Tensor]
    counts_skipped_steps: bool = False
    _unmasked: bool = False

    def due_sparse(self, layer: Layer) -> bool:
        return self.method._prunes and self.timeline.phase(layer.step) == "sparse"

    def first_mask(self, layer: Layer) -> Tensor:
        given = self.given_masks.get(layer.name)
        return self.method._first_mask(layer) if given is None else layer.part(given)

    def begin(self, layer: Layer, mask: Tensor) -> None:
        layer.mask_step, layer.previous_mask, layer.flip_interval = None, None, 0
        layer.set_mask(mask)
        if self.method._straight_through:
            layer.latent = torch.empty_like(layer.weight)
        else:
            layer.kept_when_pruned = statistics.kept(layer)
        layer.sparse = True
        layer.apply_mask()
        layer.mask_gradient()
        placement.install(layer, self.backend)

    def _sparse_layers(self) -> list[Layer]:
        for layer in self.layers:
            placement.follow(layer, self.backend)
        return [layer for layer in self.layers if layer.sparse]

    def unmask(self) -> None:
        for layer in self._sparse_layers():
            layer.restore()
        self._unmasked = True

    def remask(self) -> None:
        """Also mends the weights after a step that threw half way."""
        if self._unmasked:
            for layer in self._sparse_layers():
                layer.apply_mask()
        self._unmasked = False

    def before_step(self, grad_scale: float) -> None:
        for layer in self.layers:
            require_same_parameter(layer)
        for layer in self._sparse_layers():
            if layer.stale and layer.latent is None:
                _warn_of_other_mask(layer)
            self.method._before_step(layer, grad_scale)
        self._unmasked = True

    def after_step(self) -> None:
        self._unmasked = False
        for layer in self.layers:
            layer.step += 1
            if layer.sparse:
                self.method._after_step(layer, layer.stale or self.timeline.refreshes(layer.step))
                layer.stale = False
            if self.due_sparse(layer) and not layer.sparse:
                self.begin(layer, self.first_mask(layer))
            elif layer.sparse and not self.due_sparse(layer):
                layer.release()
                placement.install(layer, None)
            if layer.sparse:
                layer.backend.vouch(layer.weight)


def require_same_parameter(layer: Layer) -> None:
    use = layer.uses[0]
    current = use.module._parameters.get(use.attribute)
    # A sharded module swaps its own parameters in and out as it runs.
    if current is not layer.parameter and not shards.is_sharded(layer.parameter):
        raise TrainingError(
            f"{layer.name} was replaced after wb.sparsify, so its mask no longer holds. Do what "
            "replaces parameters (fully_shard, load_state_dict(assign=True)) first, then sparsify."
        )


def _warn_of_other_mask(layer: Layer) -> None:
    loaded = layer.weight != 0
    if (loaded & ~layer.mask).any() and loaded.sum() <= layer.mask.sum():
        warn(
            f"the weights loaded into {layer.name} are sparse, but not under the mask being held, "
            "and this step prunes them again. To resume, load the Sparsifier's state_dict too."
        )
