"""One pruned weight: its mask, the dense weight behind it, and the moves between the two."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench._errors import InputError
from workbench.backends.masked import MaskedBackend
from workbench.sparsity import shards
from workbench.sparsity.selection import Candidate

Score = Callable[[Tensor], Tensor]


class Layer:
    """While `sparse`, the parameter is zero outside `mask`, except inside an optimizer step.

    While not, the parameter is dense, and `mask` is the one that it would get, for statistics only.
    The tensors here have the shape of this rank's part of the parameter.
    """

    def __init__(self, candidate: Candidate, backend: MaskedBackend) -> None:
        assert candidate.layout is not None
        self.name, self.parameter = candidate.name, candidate.parameter
        self.uses, self.pattern, self.layout = candidate.uses, candidate.pattern, candidate.layout
        self.backend, self.backend_device = backend, self.parameter.device
        self.step = 0
        self.sparse = False
        self.mask = torch.ones_like(self.weight, dtype=torch.bool)
        self.mask_step: int | None = None  # when the mask was chosen
        self.previous_mask: Tensor | None = None
        self.flip_interval = 0  # steps from the previous mask to this one
        self.latent: Tensor | None = None  # only under a straight-through method
        self.stale = False  # other weights were loaded since the last step
        # A fixed mask forgets what it pruned, so its statistics are taken beforehand.
        self.kept_when_pruned: dict[str, tuple[float, float]] | None = None

    @property
    def weight(self) -> Tensor:
        return shards.local(self.parameter)

    @property
    def grad(self) -> Tensor | None:
        return None if self.parameter.grad is None else shards.local(self.parameter.grad)

    def whole(self, part: Tensor) -> Tensor:
        return shards.gather(part, self.parameter)

    def part(self, whole: Tensor) -> Tensor:
        """A copy of this rank's part, laid out and placed as the weight is."""
        dtype = torch.bool if whole.dtype == torch.bool else None
        own = shards.split(whole.detach().to(self.weight.device), self.parameter)
        return torch.empty_like(self.weight, dtype=dtype).copy_(own)

    def follow_parameter(self) -> None:
        """Catches up with a `model.to(...)`."""
        weight = self.parameter
        if self.mask.device != weight.device:
            self.mask, self.previous_mask = self.mask.to(weight.device), None
        if self.latent is not None:
            self.latent = self.latent.to(weight.device, weight.dtype)

    def dense(self) -> Tensor:
        """A copy of the dense weight behind the mask."""
        dense = self.weight.clone()
        if self.latent is not None:
            self.follow_parameter()
            self.backend.restore_(dense, self.latent, self.mask)
        return dense

    def best_mask(self, score: Score | None = None) -> Tensor:
        """The mask that the dense weight would get, by magnitude unless `score` is given."""
        return self._choose(self.dense(), score)

    def _choose(self, dense: Tensor, score: Score | None) -> Tensor:
        whole = self.whole(dense)  # shards cut through tiles
        matrix = self.layout(whole)
        if score is None:
            chosen = self.backend.choose(matrix, self.pattern)
        else:
            scores = score(matrix)
            if not isinstance(scores, Tensor) or scores.shape != matrix.shape:
                raise InputError(
                    f"the score of {self.name} must be a {tuple(matrix.shape)} tensor."
                )
            chosen = self.pattern.choose(scores)
        mask = torch.empty_like(whole, dtype=torch.bool)
        self.layout(mask).copy_(chosen)
        return shards.split(mask, self.parameter)

    def set_mask(self, mask: Tensor) -> None:
        if self.mask_step is not None and self.mask_step < self.step:
            self.previous_mask, self.flip_interval = self.mask, self.step - self.mask_step
        self.mask, self.mask_step = mask, self.step

    def apply_mask(self) -> None:
        """Dense to effective, under the current mask."""
        self.backend.apply_mask_(self.weight, self.mask, self.latent)

    def prune_by_magnitude(self) -> None:
        """Dense to effective, under a fresh mask: one pass over memory, where the back end can."""
        if shards.is_sharded(self.parameter):
            self.set_mask(self._choose(self.weight, None))
            self.apply_mask()
            return
        mask = torch.empty_like(self.mask) if self.previous_mask is None else self.previous_mask
        latent = None if self.latent is None else self.layout(self.latent)
        self.backend.prune_(self.layout(self.weight), self.pattern, self.layout(mask), latent)
        self.set_mask(mask)

    def restore(self, decay: float = 0.0) -> None:
        """Effective to dense. Adds `decay` times the pruned weights to the gradient."""
        if self.latent is not None:
            grad = self.grad if decay else None
            self.backend.restore_(self.weight, self.latent, self.mask, grad, decay)

    def release(self) -> None:
        """Leaves the parameter dense, with its latent values if it has them."""
        self.follow_parameter()
        self.restore()
        self.sparse, self.latent, self.kept_when_pruned = False, None, None

    def mask_gradient(self) -> None:
        if self.sparse and self.latent is None and (grad := self.grad) is not None:
            self.follow_parameter()
            self.backend.apply_mask_(grad, self.mask)

    def notice_load(self) -> None:
        """After `model.load_state_dict`. Loading the very weights that go with our state keeps it,
        so a model and its Sparsifier can be loaded in either order."""
        if not self.sparse:
            return
        self.follow_parameter()
        if self.latent is None:
            self.stale = True
        elif not torch.equal(self.weight, self.latent.masked_fill(~self.mask, 0)):
            self.latent.copy_(self.weight)
            self.stale = True

    def state_dict(self) -> dict[str, Any]:
        tensors = {"mask": self.mask, "previous_mask": self.previous_mask}
        if self.latent is not None:
            tensors["latent"] = self.dense()
        state = {key: self.whole(t).clone() for key, t in tensors.items() if t is not None}
        return {
            **state,
            "pattern": str(self.pattern),
            **{key: getattr(self, key) for key in _PLAIN},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key in ("mask", "previous_mask", "latent"):
            setattr(self, key, self.part(state[key]) if key in state else None)
        for key in _PLAIN:
            setattr(self, key, state[key])


_PLAIN = ("step", "sparse", "stale", "mask_step", "flip_interval", "kept_when_pruned")
