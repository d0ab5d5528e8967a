"""What every pattern offers."""

from typing import Any, Protocol, TypeGuard, runtime_checkable

from torch import Tensor


@runtime_checkable
class Pattern(Protocol):
    """What every pattern offers. Any object with these members is one, and `str` gives its name.

    A pattern works on tensors of shape (..., outputs, reduction): one matrix, or a stack of them.

    Example:
        >>> pattern = wb.patterns.parse_pattern("1:4")
        >>> pattern.sparsity, pattern.holds(pattern.choose(torch.rand(8, 8)))
        (0.75, True)
    """

    @property
    def sparsity(self) -> Any:
        """The share of the weights removed. None if the pattern takes one and has not had it."""

    def objection(self, outputs: int, reduction: int) -> str | None:
        """Why a matrix of `outputs` by `reduction` cannot take the pattern, or None if it can."""

    def choose(self, scores: Tensor) -> Tensor:
        """A legal mask of high `scores`. In a tie the first entry wins, and NaN ranks highest."""

    def holds(self, mask: Tensor) -> bool:
        """Whether the bool tensor `mask` obeys the pattern."""


class Adjustable(Pattern, Protocol):
    def at(self, sparsity: float | None) -> "Adjustable":
        """The same pattern at another sparsity, or with None at any."""


def is_adjustable(pattern: Pattern) -> TypeGuard[Adjustable]:
    return hasattr(pattern, "at")
