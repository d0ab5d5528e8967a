"""Takes layers through their schedule, one optimizer step at a time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench._errors import TrainingError, warn
from workbench.sparsity.engine import optimizers, placement, shards
from workbench.sparsity.engine.proposals import Proposal, propose
from workbench.sparsity.engine.sparse_param import SparseParam
from workbench.sparsity.interface.layer_view import LayerView
from workbench.sparsity.methods import Method
from workbench.sparsity.stats import statistics

_LEAST_SAMPLED = 0.5  # the sparsity from which the weight gradient is faster at kept entries only


@dataclass
class MaskUpdater:
    """There is one for each optimizer, with the layers that it updates.

    The masks of `peers` change together, once all of them have taken the step. They are these
    layers, or the whole model's if the method or the allocation looks at it whole.
    """

    layers: list[SparseParam]
    peers: list[SparseParam]
    method: Method
    backend: str
    given_masks: Mapping[str, Tensor]
    counts_skipped_steps: bool = False
    _unmasked: bool = False

    def first_proposals(self) -> dict[SparseParam, Proposal]:
        """Changes nothing, though it may fail."""
        return self._propose(self.peers) if self._is_sparse(0) else {}

    def start(self, proposals: Mapping[SparseParam, Proposal]) -> None:
        self._commit(proposals)
        self._conclude(bool(proposals))

    def resume(self) -> None:
        """Rebuilds what follows from the layers' state, after `start` or a load."""
        for layer in self.layers:
            layer.gradient.masked = layer.sparse and not self.method.straight_through
        self._look_ahead(self.layers)

    def notice_load(self, layer: SparseParam) -> None:
        layer.notice_load()
        self._look_ahead([layer])  # a backward rule may depend on the weights

    def unmask(self) -> None:
        for layer in self._sparse_layers():
            layer.expose()
        self._unmasked = True

    def remask(self) -> None:
        """Also mends the weights after a step that threw half way."""
        for layer in self.layers:
            self._settle(layer)
        self._unmasked = False

    def before_step(self, grad_scale: float) -> None:
        for layer in self.layers:
            require_same_parameter(layer)
        for layer in self._sparse_layers():
            if layer.stale and layer.latent is None:
                _warn_of_other_mask(layer)
        for layer in self.layers:
            layer.gradient.finish(grad_scale)
            self.method._before_step(layer, grad_scale)
        self._unmasked = True

    def after_step(self) -> None:
        touched = self.layers
        try:
            for layer in self.layers:
                layer.step += 1
                self.method._after_step(layer)
                if layer.latent is None:  # momentum has moved the pruned weights
                    self._settle(layer)
                if self.method._observes and layer.gradient.dense is not None:
                    self.method.observe(LayerView(layer))
            if all(peer.step >= self.layers[0].step for peer in self.peers):
                touched = self.peers
                self._advance()
        finally:
            self._unmasked = False
            for layer in touched:
                self._settle(layer)
                if layer.sparse:
                    layer.backend.vouch(layer.weight)
            self._look_ahead(touched)

    def _advance(self) -> None:
        step, was_sparse = self.layers[0].step, self.peers[0].sparse
        if not self._is_sparse(step):
            for layer in self.peers if was_sparse else ():
                layer.release()
            self._conclude(was_sparse)
            return
        due = [x for x in self.peers if self._is_due(x, step)]
        if any(layer.ranked_globally for layer in due):
            due = [x for x in self.peers if x.ranked_globally or x in due]
        fused = [x for x in due if self._can_fuse(x, step)]
        self.method._refresh_by_magnitude(fused)
        self._commit(self._propose([x for x in due if x not in fused]))
        self._conclude(bool(due))

    def _is_sparse(self, step: int) -> bool:
        share = self.peers[0].context.timeline.share(step)
        return self.method._prunes and share > 0 and not self.method._waits(self.peers)

    def _is_due(self, layer: SparseParam, step: int) -> bool:
        timeline = layer.context.timeline
        if not layer.sparse or timeline.changes(step, layer.target):
            return True
        reloaded = layer.stale and self.method.straight_through
        return self.method._moves and (reloaded or timeline.refreshes(step))

    def _can_fuse(self, layer: SparseParam, step: int) -> bool:
        special = layer.ranked_globally or layer.pruning_func or shards.is_sharded(layer.parameter)
        ready = layer.exposed and self.method._is_plain_magnitude(layer) and not special
        return ready and not layer.context.timeline.changes(step, layer.target)

    def _propose(self, layers: Sequence[SparseParam]) -> dict[SparseParam, Proposal]:
        for layer in layers:
            if layer.ranked_globally or not layer.sparse or self._changes(layer):
                layer.pattern = layer.context.timeline.pattern(self.layers[0].step, layer.target)
        proposals = propose(self.method, layers, self.given_masks)
        resized = (x for x in proposals if not x.sparse or self._changes(x))
        if emptied := [x.name for x in resized if not x.whole(proposals[x].mask).any()]:
            warn(f"at this sparsity, these keep no weight at all: {', '.join(emptied)}.")
        return proposals

    def _changes(self, layer: SparseParam) -> bool:
        return layer.context.timeline.changes(self.layers[0].step, layer.target)

    def _commit(self, proposals: Mapping[SparseParam, Proposal]) -> None:
        for layer, (mask, values) in proposals.items():
            layer.expose()
            if not layer.sparse:
                layer.mask_step, layer.previous_mask, layer.flip_interval = None, None, 0
                layer.latent = (
                    torch.empty_like(layer.weight) if self.method.straight_through else None
                )
            elif not self.method.straight_through:
                optimizers.forget_entries(layer.optimizer(), layer.parameter, mask & ~layer.mask)
            layer.set_mask(mask)
            if not self.method.straight_through:
                optimizers.mask_other_iterates(layer.optimizer(), layer.parameter, mask)
                layer.kept_when_pruned = statistics.kept(layer.mask_counts())
            if values is not None:
                layer.weight.copy_(torch.where(mask, values, layer.weight))
            layer.sparse, layer.gradient.masked = True, not self.method.straight_through
            if layer.gradient.masked and (grad := layer.grad) is not None:
                layer.backend.apply_mask_(grad, mask)

    def _conclude(self, changed: bool) -> None:
        """Ends a step for all the peers. changed: some mask has come, gone or moved."""
        for layer in self.peers:
            self._settle(layer)
        self.method._after_masks(self.peers, changed)
        for layer in self.peers:
            layer.stale, layer.gradient.dense = False, None
            self._settle(layer)

    def _look_ahead(self, layers: Sequence[SparseParam]) -> None:
        """Prepares the coming forward and backward pass."""
        sparse = [layer for layer in layers if layer.sparse]
        rules = dict(zip(sparse, self.method._backward_rules(sparse), strict=True))
        for layer in layers:
            layer.backward = rules.get(layer)
            self._prepare(layer)

    def _prepare(self, layer: SparseParam) -> None:
        coming, method = layer.step + 1, self.method
        chooses = method._prunes and layer.context.timeline.share(coming) > 0
        reads = method._reads_gradient and chooses and self._is_due(layer, coming)
        layer.gradient.wanted = reads or method._observes or method._wants_gradient(layer)
        unread = layer.gradient.masked and not layer.gradient.wanted
        samples = unread and layer.pattern.sparsity >= _LEAST_SAMPLED
        layer.link.mask = layer.mask if samples and not shards.is_sharded(layer.parameter) else None
        layer.leak = method._leaks(layer)
        placement.keep_up(layer, self.backend)

    def _settle(self, layer: SparseParam) -> None:
        if layer.exposed:
            layer.write(self.method._effective(layer))

    def _sparse_layers(self) -> list[SparseParam]:
        for layer in self.layers:
            placement.follow(layer, self.backend)
        return [layer for layer in self.layers if layer.sparse]


def require_same_parameter(layer: SparseParam) -> None:
    use = layer.uses[0]
    current = use.module._parameters.get(use.attribute)
    # A sharded module swaps its own parameters in and out as it runs.
    if current is not layer.parameter and not shards.is_sharded(layer.parameter):
        raise TrainingError(
            f"{layer.name} was replaced after wb.sparsify, so its mask no longer holds. Do what "
            "replaces parameters (fully_shard, load_state_dict(assign=True)) first, then sparsify."
        )


def warn_if_unmasked(layers: Iterable[SparseParam], doing: str) -> None:
    """Weights that are as sparse under another mask, as an earlier checkpoint's are, pass."""
    broken = []
    for layer in layers:
        if layer.sparse and not (layer.exposed or layer.leak or layer.weight.is_meta):
            layer.follow_parameter()
            if torch.count_nonzero(layer.weight) > _room(layer):
                broken.append(layer.name)
    if broken:
        warn(
            f"{doing} weights that do not obey their masks: {', '.join(broken)}. Something has "
            "written to them since the last step, as an average or a schedule-free optimizer's "
            "eval() does. To prune them again, give wb.sparsify the Sparsifier's masks()."
        )


def _room(layer: SparseParam) -> Tensor:
    """The most non-zeros that any of the layer's masks could have here."""
    kept = torch.count_nonzero(layer.mask)
    return kept.clamp(min=round((1 - layer.pattern.sparsity) * layer.mask.numel()))


def _warn_of_other_mask(layer: SparseParam) -> None:
    loaded = layer.weight != 0
    if (loaded & ~layer.mask).any() and loaded.sum() <= layer.mask.sum():
        warn(
            f"the weights loaded into {layer.name} are sparse, but not under the mask being held, "
            "and this step prunes them again. To resume, load the Sparsifier's state_dict too."
        )
