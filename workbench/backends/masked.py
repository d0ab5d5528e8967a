"""Every operation in plain torch: runs anywhere, and is the oracle for the other back ends."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.backends.census import Census, take_census
from workbench.backends.convolver import STOCK
from workbench.patterns import NM, FanIn, Pattern
from workbench.patterns._ranking import top
from workbench.patterns._stack import from_rows, from_tiles, rows, tiles

_LEAST_CHANNELS = 16  # in a group of a convolution


class MaskedBackend:
    """Also the base of the other back ends, which override what they can do faster.

    No method records gradients. A name that ends in `_` writes to its arguments.
    """

    name = "masked"
    convolver = STOCK

    def objection(self, weight: Tensor) -> str | None:
        """Why this back end has no product for this weight, if it has none."""
        return None

    def misfit(self, pattern: Pattern) -> str | None:
        """The same, for any weight under this pattern."""
        return None

    def vouch(self, weight: Tensor) -> None:
        """Notes that `weight` has just been masked, which may spare its products a check."""

    def why_slower(self, weight: Tensor, groups: int = 1) -> str | None:
        """Why stock torch is the faster product for this weight at any batch size, if it is."""
        channels = min(len(weight) // groups, weight.shape[1])
        if channels == 1 < groups:
            return "dense is faster for a depthwise convolution"
        few = channels < _LEAST_CHANNELS and weight.ndim > 2
        return f"dense is faster below {_LEAST_CHANNELS} channels" if few else None

    def choose(self, weight: Tensor, pattern: Pattern, by_sign: bool = False) -> Tensor:
        """The mask of the largest magnitudes, or values. weight: (..., outputs, reduction)."""
        return pattern.choose(weight if by_sign else weight.abs())

    def top(self, scores: Tensor, count: int, among: Tensor) -> Tensor:
        """The mask of the `count` highest scores that `among` allows. Both are flat."""
        return among.masked_scatter(among, top(scores[among], count))

    def pruned(self, weight: Tensor, pattern: Pattern, by_sign: bool = False) -> Tensor:
        return torch.where(self.choose(weight, pattern, by_sign), weight, 0).contiguous()

    def prune_(self, weight: Tensor, pattern: Pattern, mask: Tensor, copy: Tensor | None) -> None:
        """Chooses `mask` by magnitude, then does `apply_mask_`."""
        mask.copy_(self.choose(weight, pattern))
        self.apply_mask_(weight, mask, copy)

    def apply_mask_(self, values: Tensor, mask: Tensor, copy: Tensor | None = None) -> None:
        """Saves `values` in `copy`, then zeroes them outside the mask."""
        if copy is not None:
            copy.copy_(values)
        values.masked_fill_(~mask, 0)

    def soft_threshold(self, weight: Tensor, mask: Tensor, pattern: Pattern) -> Tensor:
        """The kept weights, each shrunk by the largest magnitude that its group prunes."""
        size = weight.abs()
        threshold = _largest_in_group(size.masked_fill(mask, 0), pattern)
        return size.sub_(threshold).clamp_(min=0).copysign_(weight).masked_fill_(~mask, 0)

    def restore_(
        self,
        weight: Tensor,
        latent: Tensor,
        mask: Tensor,
        grad: Tensor | None = None,
        decay: float = 0.0,
    ) -> None:
        """Puts `latent` back where the weight is pruned and nobody has written to it since, and
        adds `decay` times the pruned entries to `grad`."""
        weight.copy_(torch.where(mask | (weight != 0), weight, latent))
        if grad is not None:
            grad.add_(weight.masked_fill(mask, 0), alpha=decay)

    def census(
        self, weight: Tensor, latent: Tensor | None, masks: Sequence[Tensor], width: int
    ) -> Census:
        """All are stacks of one shape. masks: the mask, the previous one, and the history."""
        dense = weight
        if latent is not None:
            self.restore_(dense := weight.clone(), latent, masks[0])
        return take_census(weight, dense, masks, width)


def _largest_in_group(values: Tensor, pattern: Pattern) -> Tensor:
    """For each entry, in a shape that broadcasts."""
    if isinstance(pattern, NM):
        groups = tiles(values, 1, pattern.m, 0)
        largest = functools.reduce(torch.maximum, groups.split(1, -1))
        return from_tiles(largest.expand_as(groups), values.shape)
    if isinstance(pattern, FanIn):
        matrix = rows(values)
        return from_rows(matrix.amax(1, keepdim=True).expand_as(matrix), values.shape)
    return values.max()


MASKED = MaskedBackend()
