"""How the time of a layer's forward + backward grows with its work, and falls with threads."""

import statistics
from collections.abc import Iterator
from typing import Any

import torch

from workbench._timing import interleave
from workbench.benchmarks.cases import Shape, Work, shape_name
from workbench.benchmarks.patterns import Recipe, recipe_case

_RECIPES = Recipe("2:4t"), Recipe("unstructured", 0.9)
_TIMES = 10


def scaling_rows(shape: Shape, tokens: int, rounds: int) -> Iterator[dict[str, Any]]:
    """`ratio` is the changed work's time over that of the work as it was."""
    wide = 2 * shape[0], _TIMES // 2 * shape[1]
    changes = {
        f"{_TIMES}x the tokens": (shape, _TIMES * tokens),
        f"{_TIMES}x the weights, {shape_name(wide)}": (wide, tokens),
        f"1 thread, not {torch.get_num_threads()}": None,
    }
    for recipe in _RECIPES:
        base = recipe_case(recipe, shape, tokens).ours
        for change, sizes in changes.items():
            other = recipe_case(recipe, *sizes).ours if sizes else _on_one_thread(base)
            before, after = interleave([base, other], rounds)
            ratio = statistics.median(a / b for a, b in zip(after, before, strict=True))
            yield {
                "work": str(recipe),
                "shape": shape_name(shape),
                "change": change,
                "ratio": ratio,
            }


def _on_one_thread(work: Work) -> Work:
    def alone() -> None:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            work()
        finally:
            torch.set_num_threads(threads)

    return alone
