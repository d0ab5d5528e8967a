"""What a user asks of a layer's slices: a mode and a factor, a memory budget, or both."""

import functools
import math
import numbers
import re
import time
from typing import Any, NamedTuple

import torch

from workbench._errors import InputError, require_choice, require_int, require_type
from workbench.native.memory import free_bytes
from workbench.nn.arguments import COLUMNS, DISABLED, REDUCTION, ROWS

Budget = int | float | str | None
MODES = ROWS, REDUCTION, COLUMNS, DISABLED
_UNITS = {"b": 1} | {
    f"{prefix}{infix}b": base**power
    for power, prefix in enumerate("kmgt", 1)
    for infix, base in (("", 1000), ("i", 1024))
}


def check_mode(mode: str, factor: int, keep_precision: bool) -> None:
    require_choice("mode", mode, MODES)
    require_int("factor", factor)
    require_type("keep_precision", keep_precision, bool, "true or false")


class Slicing(NamedTuple):
    mode: str = DISABLED
    factor: int = 1
    keep_precision: bool = False
    budget: int | None = None  # in bytes
    share: str | None = None  # or a proportion of the free memory, for `share_in_bytes`

    def transposed(self) -> "Slicing":
        """The same slices, of the transposed product."""
        return Slicing({ROWS: COLUMNS, COLUMNS: ROWS}.get(self.mode, self.mode), *self[1:])


def make_slicing(
    mode: str | None = None,
    factor: int = 1,
    keep_precision: bool = False,
    memory_budget: Budget = None,
) -> Slicing | None:
    """None if nothing is asked for."""
    check_mode(DISABLED if mode is None else mode, factor, keep_precision)
    if mode is None and factor > 1:
        raise InputError(f"factor={factor} needs a mode, one of: {', '.join(MODES)}.")
    mode = mode or DISABLED
    size, share = (None, None) if memory_budget is None else _read_budget(memory_budget)
    if mode == DISABLED and memory_budget is None:
        return None
    stamped = None if share is None else f"{share} {time.time_ns()}"
    return Slicing(mode, int(factor), keep_precision, size, stamped)


def _read_budget(given: Any) -> tuple[int | None, float | None]:
    amount, unit = math.nan, ""
    if isinstance(given, numbers.Real) and not isinstance(given, bool):
        amount, unit = float(given), "b" if isinstance(given, numbers.Integral) else ""
    elif match := re.fullmatch(r"(\d*\.?\d+(?:e\d+)?) *([a-z%]*)", str(given).strip().lower()):
        amount, unit = float(match[1]), match[2] or "b" * match[1].isdigit()
    if unit == "%" or (not unit and amount <= 1):
        if 0 < (share := amount / 100 if unit else amount) <= 1:
            return None, share
    elif 1 <= (size := amount * _UNITS.get(unit or "b", math.nan)) < 2**63:
        return int(size), None
    raise InputError(
        "memory_budget must be at least 1 byte (as 64_000_000 or '64 MB'), or a proportion of the "
        f"free memory above 0 and up to 1.0 (as 0.25 or '25%'), not {given!r}."
    )


@functools.lru_cache(maxsize=4096)
def share_in_bytes(share: str, device: torch.device) -> int:
    """`share` holds the time at which it was set. So the free memory is read once for each
    setting, and the plan does not change from step to step."""
    return int(float(share.split()[0]) * free_bytes(device))


def in_units(size: int) -> str:
    """Rounded up, so that the text will do as a budget."""
    unit = next((u for u in ("GB", "MB", "kB") if size >= _UNITS[u.lower()]), "B")
    return f"{-(-10 * size // _UNITS[unit.lower()]) / 10:g} {unit}"


def cuts(size: int, parts: int, unit: int = 1) -> list[slice]:
    """Slices of nearly equal length that start at multiples of `unit`. None is empty."""
    units = -(-size // unit)
    parts = max(1, min(parts, units))
    ends = [min(size, -(-units * part // parts) * unit) for part in range(parts + 1)]
    return [slice(ends[part], ends[part + 1]) for part in range(parts)]
