"""How the time of a layer's forward + backward grows with its work, and falls with threads."""

import statistics
from collections.abc import Iterator
from typing import Any

import torch

from workbench._timing import interleave
from workbench.benchmarks.case import Case, Shape, Work, shape_name
from workbench.benchmarks.patterns import Recipe, recipe_case

_RECIPES = Recipe("2:4t"), Recipe("unstructured", 0.9)
_TIMES = 10


def scaling_rows(shape: Shape, tokens: int, rounds: int) -> Iterator[dict[str, Any]]:
    """`ratio` is the changed work's time over that of the work as it was. `dense_ratio` is the
    same for dense torch, and shows what the machine allows."""
    wide = 2 * shape[0], _TIMES // 2 * shape[1]
    changes = {
        f"{_TIMES}x the tokens": (shape, _TIMES * tokens),
        f"{_TIMES}x the weights, {shape_name(wide)}": (wide, tokens),
        f"1 thread, not {torch.get_num_threads()}": None,
    }
    for recipe in _RECIPES:
        base = _sides(recipe_case(recipe, shape, tokens))
        for change, sizes in changes.items():
            other = _sides(recipe_case(recipe, *sizes)) if sizes else map(_on_one_thread, base)
            times = interleave([*base, *other], rounds)
            ratio, dense_ratio = (
                statistics.median(a / b for a, b in zip(after, before, strict=True))
                for before, after in zip(times[:2], times[2:], strict=True)
            )
            row = {"work": str(recipe), "shape": shape_name(shape), "change": change}
            yield {**row, "ratio": ratio, "dense_ratio": dense_ratio}


def _sides(case: Case) -> tuple[Work, Work]:
    return case.ours, case.dense


def _on_one_thread(work: Work) -> Work:
    def alone() -> None:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            work()
        finally:
            torch.set_num_threads(threads)

    return alone
