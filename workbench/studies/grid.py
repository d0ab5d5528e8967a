"""The edges of a tuning grid: a best value there may not be the best that there is."""

import math

from workbench.studies.cases import Case, merged


def edges(case: Case, best: int) -> dict[str, str | None]:
    """Each numeric key whose best value is the lowest or the highest tried, with the next value to
    try, if there is one. Nothing lies below a zero."""
    found: dict[str, str | None] = {}
    for key, text in case.candidates[best][0].items():
        try:
            tried = sorted({float(settings[key]) for settings, _ in case.candidates})
        except ValueError:  # names, which have no order
            continue
        if (value := float(text)) and len(tried) > 1 and value in (tried[0], tried[-1]):
            neighbour = tried[1] if value == tried[0] else tried[-2]
            beyond = value * value / neighbour if value * neighbour > 0 else 2 * value - neighbour
            # An int counts steps or units, and a float may be a fraction of the run.
            whole = text.lstrip("+-").isdigit()
            beyond = round(beyond) if whole else float(f"{beyond:.2g}")
            found[key] = repr(beyond) if math.isfinite(beyond) and beyond not in tried else None
    return found


def candidate_at(case: Case, best: int, key: str, value: str) -> tuple[dict[str, str], list[str]]:
    """The best candidate, with another value of one key."""
    settings, words = case.candidates[best]
    spelt = next(own for word in words if (own := word.partition("=")[0]).lstrip("+") == key)
    return settings | {key: value}, merged(words, [f"{spelt}={value}"])
