"""What a view draws, said once for the live widget and for the figure that goes in a paper."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

# Okabe & Ito's colours, without the yellow and the black that vanish in one theme or the other.
BLUE, ORANGE, GREEN, PINK, SKY, RED, GREY = COLOURS = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#56B4E9",
    "#D55E00",
    "#8A8A8A",
)


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[Any]  # numbers, or the names of categories
    y: Sequence[float]
    kind: Literal["line", "bars", "points"] = "line"
    style: int = 0  # the colour; once those run out, the dash or the marker changes too
    spread: Sequence[float] | None = None  # on either side of y
    labels: Sequence[str] | None = None  # written above bars

    @property
    def colour(self) -> str:
        return COLOURS[self.style % len(COLOURS)]

    @property
    def variant(self) -> int:
        return self.style // len(COLOURS) % 3


@dataclass(frozen=True)
class Chart:
    x_label: str
    y_label: str
    series: Sequence[Series] = ()
    cursor: float | None = None  # a vertical line
    level: float | None = None  # a horizontal one
    note: str = "no data"  # in place of the series, if there are none
    legend: bool = True
    shares: bool = False  # the y axis runs from 0 to 1

    @property
    def categorical(self) -> bool:
        return any(len(s.x) and isinstance(s.x[0], str) for s in self.series)


def curve(rows: Sequence[dict[str, float]], key: str, name: str, style: int = 0) -> list[Series]:
    """One metric over the steps, if the run has it."""
    points = [(row["step"], row[key]) for row in rows if key in row]
    x, y = [step for step, _ in points], [value for _, value in points]
    return [Series(name, x, y, style=style)] if points else []
