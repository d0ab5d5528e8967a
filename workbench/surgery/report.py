"""What shrinking did."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from workbench._table import table
from workbench.surgery.choice import Choice
from workbench.surgery.graph import OUTPUT, Graph


@dataclass(frozen=True)
class LayerCut:
    before: int
    kept: tuple[int, ...]  # the outputs that stay, by their old indices
    spared: dict[str, int]  # how many more were to go, by the reason that they stay
    returned: bool  # the model also returns these outputs, and now returns fewer

    @property
    def after(self) -> int:
        return len(self.kept)

    @property
    def notes(self) -> list[str]:
        notes = [f"{count} stay: {reason}" for reason, count in self.spared.items()]
        return notes + ["also returned, as a hidden state that is now smaller"] * self.returned


@dataclass(frozen=True, repr=False)
class ShrinkReport:
    """Prints as a table. Differences are the largest absolute ones, on the example inputs."""

    layers: dict[str, LayerCut]
    parameters: tuple[int, int]  # before and after
    difference: float  # from the masked model
    change: float  # from the model as it was given
    inexact: dict[str, str]  # by module, why it does not compute what it did in the masked model
    new_biases: tuple[str, ...]
    unused: tuple[str, ...]  # parameters that the example did not reach

    def __repr__(self) -> str:
        rows = [("layer", "outputs", "note")]
        rows += [
            (n, f"{x.before} -> {x.after}", "; ".join(x.notes)) for n, x in self.layers.items()
        ]
        lines = [f"{name or 'the model'} is inexact: {why}" for name, why in self.inexact.items()]
        for what, names in (("new", self.new_biases), ("not reached, and left whole", self.unused)):
            lines += [f"{what}: {', '.join(names)}"] * bool(names)
        return "\n".join([table(rows), "", *lines, self._totals()])

    def caveat(self) -> str | None:
        """One line, if anything did not go as asked or is not exact."""
        notes = [
            f"{name}: {note}"
            for name, layer in self.layers.items()
            for note in layer.notes
            if not note.endswith((OUTPUT, "excluded"))
        ]
        notes += [f"{name} is inexact: {why}" for name, why in self.inexact.items()]
        notes += [f"{name} was not reached" for name in self.unused]
        if not notes:
            return None
        more = f"; wb.shrink_report(model) has {len(notes) - 1} more" * (len(notes) > 1)
        return f"{self._totals()} {notes[0]}{more}."

    def _totals(self) -> str:
        return (
            f"{self.parameters[0]:,} -> {self.parameters[1]:,} parameters. The output differs by "
            f"{self.difference:.2g} from the masked model's, and by {self.change:.2g} from before."
        )


def layer_cuts(graph: Graph, choice: Choice) -> dict[str, LayerCut]:
    """By module. One with several sets of outputs, as a deep LSTM, has an entry for each."""
    firsts = {id(producer.outputs): producer for producer in reversed(graph.producers)}
    producers = [
        producer for producer in graph.producers if firsts[id(producer.outputs)] is producer
    ]
    counts, cuts = Counter(map(graph.layer_of, producers)), {}
    for producer in producers:
        name, channels = graph.layer_of(producer), graph.of(producer.outputs)
        cuts[name if counts[name] == 1 else graph.names[id(producer.weight)]] = LayerCut(
            before=len(channels),
            kept=tuple(np.flatnonzero(choice.keep[channels]).tolist()),
            spared=dict(Counter(filter(None, choice.spared[channels]))),
            returned=bool((graph.returned & ~choice.keep)[channels].any()),
        )
    return cuts
