"""Draws speed against sparsity."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from workbench.benchmarks.patterns import Recipe

_TICKS = (0.5, 0.75, 0.9, 0.95, 0.98)
_SPEEDS = (0.25, 0.5, 1, 2, 4, 8, 16)


def draw(recipes: Sequence[Recipe], rows: Sequence[dict[str, Any]], title: str, path: Path) -> None:
    """One row for each recipe. Both axes are logarithmic, so the limit is a straight line."""
    lines: dict[str, list[tuple[float, float]]] = {}
    for recipe, row in zip(recipes, rows, strict=True):
        limit = recipe.limit
        family = recipe.pattern if recipe.sparsity or recipe.pattern.endswith("t") else "N:M"
        lines.setdefault(f"ours, {family}", []).append((limit, row["speedup"]))
        for peer, speedup in row["peers"].items() if recipe.pattern == "unstructured" else ():
            lines.setdefault(f"{peer}, unstructured", []).append((limit, speedup))
    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", title=title)
    axes.plot([2, 16], [2, 16], ":", color="grey", label="arithmetic limit")
    axes.axhline(1, color="grey", linewidth=0.8)
    for name, points in lines.items():
        style = "o-" if name.startswith("ours") else "x--"
        axes.plot(*zip(*sorted(points), strict=True), style, label=name, markersize=4)
    axes.minorticks_off()
    axes.set_xticks([1 / (1 - s) for s in _TICKS], [f"{s:.0%}" for s in _TICKS])
    axes.set_yticks(_SPEEDS, [f"{speed}x" for speed in _SPEEDS])
    axes.set(xlabel="sparsity, with a fixed mask", ylabel="forward + backward, against dense")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)
