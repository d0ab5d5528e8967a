"""Backward passes that a method prescribes in place of the exact one, alike on every back end."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workbench._internals.torch import mark_static_address
from workbench.native import gpu


@dataclass
class BackwardRule:
    mask: Tensor | None = None  # the input gradient sees only these weights
    seed: Tensor | None = None  # the weight gradient uses MVUE; an int64 that each call raises

    def for_call(self, x: Tensor, weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The mask and the seed, where the gradient that each changes is wanted."""
        mask = self.mask.to(weight.device) if self.mask is not None and x.requires_grad else None
        seed = _next_seed(self.seed) if self.seed is not None and weight.requires_grad else None
        return mask, seed


def seed_counter(seed: int, device: torch.device, earlier: BackwardRule | None) -> Tensor:
    """A rule's `seed` for the coming step.

    On a GPU it stays at one address, where a CUDA graph raises it at each replay. A graph that
    holds the optimizer's step too must not set it, or every replay would draw the same numbers.
    """
    if not gpu.serves(device):
        return torch.tensor(seed, device="cpu")
    counter = None if earlier is None else earlier.seed
    if counter is None or counter.device != device:
        gpu.find(device).require_not_capturing("MVUE's first step")
        counter = torch.full((), seed, dtype=torch.int64, device=device)
        # Or torch.compile's graphs would take it for a new input each time, and refuse to raise it.
        mark_static_address(counter)
    elif not gpu.find(device).capturing():
        counter.fill_(seed)
    return counter


@torch.library.custom_op("workbench::next_seed", mutates_args=("counter",))
def _next_seed(counter: Tensor) -> Tensor:
    """An operator, since a compiler would redo a plain copy in the backward pass, too late."""
    return counter.add_(1).clone()


_next_seed.register_fake(lambda counter: counter.new_empty(()))
