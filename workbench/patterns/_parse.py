"""What every pattern offers, and how one is spelt."""

import math
import re
from typing import Protocol, runtime_checkable

from torch import Tensor

from workbench._errors import InputError, require_number, unknown
from workbench.patterns._nm import NM


@runtime_checkable
class Pattern(Protocol):
    """Works on (..., outputs, reduction): one matrix or a stack of them. `str` gives its name."""

    @property
    def sparsity(self) -> float: ...

    def objection(self, outputs: int, reduction: int) -> str | None:
        """Why a matrix of this size cannot take the pattern, if it cannot."""

    def choose(self, scores: Tensor) -> Tensor:
        """A legal mask of high scores. The lowest row-major index wins a tie; NaN ranks highest."""

    def holds(self, mask: Tensor) -> bool: ...


def parse_pattern(pattern: str | Pattern, sparsity: float | None = None) -> Pattern:
    if not isinstance(pattern, Pattern):
        pattern = _from_text(pattern)
    if sparsity is not None:
        require_number("sparsity", sparsity, 0, 1)
        if not math.isclose(sparsity, pattern.sparsity, abs_tol=1e-3):
            raise InputError(
                f"sparsity={sparsity} contradicts pattern '{pattern}', which removes "
                f"{pattern.sparsity:g} of the weights. Leave sparsity unset."
            )
    return pattern


def _from_text(text: object) -> Pattern:
    if isinstance(text, str) and (match := re.fullmatch(r"(\d+):(\d+)(t?)", text.strip().lower())):
        return NM(int(match[1]), int(match[2]), bool(match[3]))
    raise unknown("pattern", text, ["2:4", "2:4t", "any N:M", "any N:Mt"])
