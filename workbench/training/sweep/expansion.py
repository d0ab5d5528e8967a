"""From a command line's overrides to those of each job."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from hydra.errors import HydraException

from workbench._errors import InputError
from workbench._internals.hydra import (
    IntervalSweep,
    Override,
    RangeSweep,
    combinations,
    parse_overrides,
)
from workbench.training.config.compose import Request, own_hydra, reworded

MOST_JOBS = 10_000


def expand(request: Request) -> list[list[str]]:
    """The overrides of each job."""
    _check(request)
    if not request.multirun:
        return [request.overrides]
    with reworded(request, request.overrides), own_hydra(request):
        parsed = parse_overrides(request.overrides, with_groups=True)
        require_few(parsed)
        jobs = combinations(parsed)
    if not jobs:
        raise InputError(f"there are no jobs: one of {' '.join(request.overrides)} has no values.")
    # Hydra writes each value out anew, and so makes 1.1 of a name that was typed as 1.10.
    last = {own.get_key_element(): own for own in parsed}.values()
    typed = [None if own.is_sweep_override() else own.input_line for own in last]
    return [[own or word for own, word in zip(typed, job, strict=True)] for job in jobs]


def first_job(request: Request) -> list[str]:
    """The overrides of one job of a sweep or a search, however many it has."""
    request = dataclasses.replace(request, multirun=True)
    _check(request)
    words = []
    for word in request.overrides:
        override = parse_override(word)
        if isinstance(values := override.value(), IntervalSweep | RangeSweep):
            word = f"{override.get_key_element()}={values.start}"
        elif override.is_sweep_override():
            (word,) = expand(dataclasses.replace(request, overrides=[word]))[0]
        words.append(word)
    return words


def require_few(overrides: Sequence[Override]) -> None:
    """Counts the combinations without making them."""
    swept = [own for own in overrides if own.is_sweep_override()]
    counts = {own.get_key_element(): _count(own) for own in swept}
    for own in swept:  # Hydra also lists the values of one that a later one replaces
        require_size(_count(own), str(own.input_line))
    require_size(math.prod(counts.values()), " ".join(str(own.input_line) for own in swept))


def require_size(jobs: int, what: str) -> None:
    if jobs > MOST_JOBS:
        raise InputError(
            f"{what} asks for more than {MOST_JOBS:,} jobs, the most that one command runs. "
            "Give fewer values, or split them over several commands."
        )


def _count(override: Override) -> int:
    """Up to one more than the limit."""
    if isinstance(sweep := override.value(), IntervalSweep):
        raise InputError(
            f"{override.input_line} has no list of values to run. Give one, or search it with "
            "-m hydra/sweeper=optuna."
        )
    values = sweep.range() if isinstance(sweep, RangeSweep) else override.sweep_iterator()
    return sum(1 for _ in itertools.islice(values, MOST_JOBS + 1))


def _check(request: Request) -> None:
    for override in map(parse_override, request.overrides):
        if override.is_sweep_override() and not request.multirun:
            raise InputError(
                f"{override.input_line} gives several values. To run each, use "
                "`python -m workbench.run -m ...`; for a list, write [a,b]."
            )
        if override.is_sweep_override() and override.is_hydra_override():
            raise InputError(f"{override.input_line}: Hydra's own settings cannot be swept.")
        if override.key_or_group == "hydra.run.dir":
            raise InputError("the run directory is set by out=..., not by hydra.run.dir.")


def parse_override(word: str) -> Override:
    try:
        return parse_overrides([word])[0]
    except HydraException:
        key, equals, value = word.partition("=")
        advice = f"""Quote an unusual value: "{key}='{value}'".""" if equals else "Write key=value."
        raise InputError(f"cannot read the override {word!r}. {advice}") from None
