"""Backward passes that a method prescribes in place of the exact one, alike on every back end."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class BackwardRule:
    mask: Tensor | None = None  # the input gradient sees only these weights
    seed: Tensor | None = None  # the weight gradient uses MVUE; a CPU scalar that each call raises

    def for_call(self, x: Tensor, weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The mask and the seed, where the gradient that each changes is wanted."""
        mask = self.mask.to(weight.device) if self.mask is not None and x.requires_grad else None
        seed = _next_seed(self.seed) if self.seed is not None and weight.requires_grad else None
        return mask, seed


@torch.library.custom_op("workbench::next_seed", mutates_args=("counter",))
def _next_seed(counter: Tensor) -> Tensor:
    """An operator, since a compiler would redo a plain copy in the backward pass, too late."""
    return counter.add_(1).clone()


_next_seed.register_fake(lambda counter: counter.new_empty(()))
