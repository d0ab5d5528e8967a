"""What every pattern offers."""

from typing import Any, Protocol, TypeGuard, runtime_checkable

from torch import Tensor


@runtime_checkable
class Pattern(Protocol):
    """Works on (..., outputs, reduction): one matrix or a stack of them. `str` gives its name."""

    @property
    def sparsity(self) -> Any:
        """The share of the weights removed. None if the pattern takes one and has not had it."""

    def objection(self, outputs: int, reduction: int) -> str | None:
        """Why a matrix of this size cannot take the pattern, if it cannot."""

    def choose(self, scores: Tensor) -> Tensor:
        """A legal mask of high scores. The lowest row-major index wins a tie; NaN ranks highest."""

    def holds(self, mask: Tensor) -> bool: ...


class Adjustable(Pattern, Protocol):
    def at(self, sparsity: float | None) -> "Adjustable":
        """The same pattern at another sparsity, or with None at any."""


def is_adjustable(pattern: Pattern) -> TypeGuard[Adjustable]:
    return hasattr(pattern, "at")
