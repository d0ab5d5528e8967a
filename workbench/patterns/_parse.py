"""How a pattern is spelt."""

import dataclasses
import math
import re
from collections.abc import Callable

from torch import Tensor

from workbench._errors import InputError, require_choice, require_number, unknown
from workbench.patterns._adjustable import Block, Channel, FanIn, FromFunction, Unstructured
from workbench.patterns._nm import ALGORITHMS, NM
from workbench.patterns._protocol import Pattern, is_adjustable
from workbench.patterns._vnm import VNM

Spelling = str | Pattern | Callable[[Tensor, float], Tensor]

_NAMED: dict[str, Pattern] = {str(p): p for p in (Unstructured(), FanIn(), Channel())}
_EXAMPLES = ["2:4", "2:4t", "64:2:8", "block:4x4", *_NAMED, "any N:M, N:Mt, V:N:M or block:RxC"]


def parse_pattern(
    pattern: Spelling, sparsity: float | None = None, algorithm: str | None = None
) -> Pattern:
    """Turns a pattern's name into its object.

    Args:
        pattern: A name such as "2:4t", a pattern object, or `function(scores, sparsity)`.
        sparsity: The share to remove. It must agree with a pattern that has its own, as 2:4 does.
        algorithm: "greedy" or "best", for a transposable pattern.

    Example:
        >>> wb.patterns.parse_pattern("block:4x4", sparsity=0.9)
        Block(sparsity=0.9, rows=4, columns=4)
    """
    parsed = _as_object(pattern)
    if algorithm is not None:
        require_choice("algorithm", algorithm, ALGORITHMS)
        if isinstance(parsed, NM):
            parsed = dataclasses.replace(parsed, algorithm=algorithm)
        elif isinstance(parsed, VNM) and algorithm == "best":
            raise InputError(f"pattern '{parsed}' has only algorithm='greedy'.")
    if sparsity is None:
        return parsed
    require_number("sparsity", sparsity, 0, 1)
    if is_adjustable(parsed) and parsed.sparsity is None:
        return parsed.at(sparsity)
    if not math.isclose(sparsity, parsed.sparsity, abs_tol=1e-3):
        raise InputError(
            f"sparsity={sparsity} contradicts pattern '{parsed}', which removes "
            f"{parsed.sparsity:g} of the weights. Leave sparsity unset, or choose a pattern that "
            "takes one, such as 'unstructured'."
        )
    return parsed


def _as_object(pattern: object) -> Pattern:
    if isinstance(pattern, type):
        raise InputError(f"pattern must be an object, not a class: write {pattern.__name__}(...).")
    if isinstance(pattern, Pattern):
        return pattern
    if callable(pattern):
        return FromFunction(pattern)
    text = pattern.strip().lower() if isinstance(pattern, str) else ""
    if match := re.fullmatch(r"(\d+):(\d+)(t?)", text):
        return NM(int(match[1]), int(match[2]), bool(match[3]))
    if match := re.fullmatch(r"(\d+):(\d+):(\d+)", text):
        return VNM(*map(int, match.groups()))
    if match := re.fullmatch(r"block:(\d+)x(\d+)", text):
        return Block(int(match[1]), int(match[2]))
    if text in _NAMED:
        return _NAMED[text]
    raise unknown("pattern", pattern, _EXAMPLES)
