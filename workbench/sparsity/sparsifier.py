"""The object that `wb.sparsify` returns."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from workbench._errors import InputError
from workbench.sparsity import placement, shards, statistics, watch
from workbench.sparsity.driver import Driver
from workbench.sparsity.hooks import LoadHook, hook_optimizer
from workbench.sparsity.layer import Layer
from workbench.sparsity.report import LayerReport, Report
from workbench.sparsity.selection import Candidate

STATE_FORMAT = 1


class Sparsifier:
    """Holds the masks of one `wb.sparsify` call, and lives as long as the model does.

    On a sharded model, every rank must call each method.
    """

    def __init__(
        self,
        model: nn.Module,
        candidates: Sequence[Candidate],
        drivers: Sequence[Driver],
        optimizers: Sequence[Optimizer],
    ) -> None:
        self._model, self._candidates, self._drivers = model, candidates, drivers
        self._method, self._backend = drivers[0].method, drivers[0].backend
        driven = {layer.name: layer for driver in drivers for layer in driver.layers}
        self._layers = {c.name: driven[c.name] for c in candidates if c.name in driven}
        self._handles: list[RemovableHandle] = []
        self._active = True
        if self._method._prunes:
            for layer in self._layers.values():
                self._hook_layer(layer)
        for optimizer, driver in zip(optimizers, drivers, strict=False):
            self._handles += hook_optimizer(optimizer, driver)
        watch.add(self, optimizers if self._method._prunes else [])

    def masks(self) -> dict[str, Tensor]:
        """Copies of the masks, by parameter name. All true while a layer is dense."""
        return {
            name: layer.whole(layer.mask.clone() if layer.sparse else torch.ones_like(layer.mask))
            for name, layer in self._settled().items()
        }

    def latent(self) -> dict[str, Tensor]:
        """Copies of the dense weights behind the masks. A fixed mask has nothing behind it."""
        return {name: layer.whole(layer.dense()) for name, layer in self._settled().items()}

    def report(self) -> Report:
        """A record for every weight of the model, pruned or not. Prints as a table."""
        self._settled()
        return Report({c.name: self._record(c) for c in self._candidates})

    def stats(self) -> dict[str, float]:
        """Mask statistics over the selected layers, as `mask/...` and `layer/<name>/...`."""
        self._probe()
        return statistics.summarise(list(self._layers.values()))

    def state_dict(self) -> dict[str, Any]:
        """What an exact resume needs, beside the model's and the optimizer's own state."""
        layers = {name: layer.state_dict() for name, layer in self._settled().items()}
        return {"format": STATE_FORMAT, "method": self._method.name, "layers": layers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Leaves the weights alone: load the model's state too, before or after."""
        self._check_state(state)
        for name, layer in self._settled().items():
            layer.load_state_dict(state["layers"][name])
            placement.install(layer, self._backend if self._active else None)

    def finalize(self) -> nn.Module:
        """Removes every hook, and returns the model: stock modules with the effective weights."""
        if self._active:
            for layer in self._settled().values():
                placement.install(layer, None)
            for handle in self._handles:
                handle.remove()
            watch.remove(self)
            self._active = False
        return self._model

    def __repr__(self) -> str:
        return (
            f"Sparsifier({self._method!r}, {len(self._layers)} layers, backend={self._backend!r})"
        )

    def _settled(self) -> dict[str, Layer]:
        for driver in self._drivers:
            driver.remask()
        for layer in self._layers.values():
            placement.follow(layer, self._backend, self._active)
        return self._layers

    def _probe(self) -> None:
        """Notes the mask that each dense layer would get now."""
        for layer in self._settled().values():
            if not layer.sparse:
                layer.set_mask(layer.best_mask())

    def _count_skipped_steps(self) -> None:
        """Lets the schedule advance on a step that GradScaler skips, and so spares the hooks their
        wait for the GPU. The weights and masks come out of such a step unchanged."""
        for driver in self._drivers:
            driver.counts_skipped_steps = True

    def _hook_layer(self, layer: Layer) -> None:
        # Through this hook the model keeps us alive.
        notice = LoadHook(lambda: self._layers[layer.name].notice_load())
        self._handles += [
            use.module.register_load_state_dict_post_hook(notice) for use in layer.uses
        ]
        if not self._method._straight_through:
            mask_gradient = weakref.WeakMethod(layer.mask_gradient)
            parameter, trainable = layer.parameter, layer.parameter.requires_grad
            parameter.requires_grad_(True)  # a frozen one takes no hook, yet may be thawed later
            self._handles.append(
                parameter.register_post_accumulate_grad_hook(
                    lambda _: work() if (work := mask_gradient()) else None
                )
            )
            parameter.requires_grad_(trainable)

    def _record(self, candidate: Candidate) -> LayerReport:
        weight = shards.gather(shards.local(candidate.parameter), candidate.parameter)
        sparsity = statistics.divide(statistics.zeros(weight))
        if candidate.skipped or not self._method._prunes:
            return LayerReport("dense", placement.STOCK, sparsity, candidate.skipped)
        layer = self._layers[candidate.name]
        where = placement.observed(layer, self._backend)
        note = where.note
        if not layer.sparse:
            note = f"on stock torch in its {self._drivers[0].timeline.phase(layer.step)}"
        return LayerReport(str(layer.pattern), where.backend, sparsity, note=note)

    def _check_state(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not {"format", "method", "layers"} <= set(state):
            raise InputError("this is not the state_dict of a Sparsifier.")
        if state["format"] != STATE_FORMAT:
            raise InputError(
                f"the state has format {state['format']}, and this version reads format "
                f"{STATE_FORMAT}. Upgrade sparse-workbench."
            )
        if state["method"] != self._method.name:
            raise InputError(
                f"the state is of method {state['method']!r}, not {self._method.name!r}."
            )
        if odd := sorted(set(state["layers"]) ^ set(self._layers)):
            raise InputError(f"the state and this Sparsifier differ in layers: {', '.join(odd)}.")
        for name, layer in self._layers.items():
            saved = state["layers"][name]
            theirs = saved["pattern"], tuple(saved["mask"].shape)
            ours = str(layer.pattern), tuple(layer.parameter.shape)
            if theirs != ours:
                raise InputError(f"{name} has pattern and shape {ours}, but {theirs} in the state.")
