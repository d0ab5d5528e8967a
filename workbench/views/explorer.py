"""`wb.explore`: one layer's mask through time, beside its histograms and the run's curves."""

import functools
import math
from html import escape
from typing import Any

import ipywidgets as widgets
import numpy as np

from workbench._errors import require_choice
from workbench.tracking.matrices import Frame, Histogram
from workbench.views.charts import Chart, Series, curve
from workbench.views.grid import Grid
from workbench.views.pictures import Painter, Picture, Window, group_shape
from workbench.views.recordings import recording_of
from workbench.views.view import View, control, offer, row

COLOURINGS = ("mask", "weight", "change", "flips")
_SIDE, _CLOSEST = 512, 8  # pixels; and weights in view at the greatest zoom
_WIDEST_GROUP, _MOST_BARS, _CURVES = 16, 16, 3
_OF_THE_LAYER = {
    "share of this layer": {"sparsity": "zero", "flip_rate": "flipped"},
    "history of the mask": {"first_overlap": "overlap with first", "ever_active": "ever active"},
    "share kept": {"kept_energy": "energy", "kept_magnitude": "magnitude"},
}


def explore(
    source: Any, layer: str | None = None, colour: str = "mask", zoom: int = 0
) -> "Explorer":
    """Shows a layer's mask through time in a notebook, beside histograms and the run's curves.

    Args:
        source: A Run or its path, a live Sparsifier, or a plain model.
        layer: The name of the weight to show first.
        colour: "mask", "weight", "change" (since the snapshot before) or "flips" (over the run).
        zoom: Each step halves the side of the window in view.

    Example:
        >>> view = wb.explore(wb.sparsify(nn.Linear(64, 64)), colour="weight")
        >>> view.figure().savefig("mask.pdf")
    """
    require_choice("colour", colour, COLOURINGS)
    view = Explorer(source)
    if layer is not None:
        require_choice("layer", layer, view.layer.options)
        view.layer.value = layer
    view.colour.value, view.zoom.value = colour, zoom
    return view


class Explorer(View):
    """Its controls are `layer`, `time` (the snapshot's number), `colour`, `zoom`, `top` and
    `left`."""

    _figure_columns = 4

    def __init__(self, source: Any) -> None:
        super().__init__()
        self._recording = recording_of(source)
        self._recording.refresh()
        self._frame = functools.lru_cache(2)(self._recording.frame)
        self._flips = functools.lru_cache(1)(self._recording.flips)
        self._curves: dict[str, list[Series]] = {}
        self._side = 0
        self._lay_out()
        self._on([self.layer], self._show_layer)
        self._on([self.time], self._show_step)
        self._on([self.colour, self.zoom, self.top, self.left], self._paint)
        self._on([self._refresh], self.refresh)
        with self._changing():
            self._show_recording()

    def refresh(self) -> None:
        """Reads a run again, or takes a new snapshot of a live Sparsifier or model."""
        with self._changing():
            self._recording.refresh()
            self._frame.cache_clear()
            self._flips.cache_clear()
            self._show_recording()

    def _lay_out(self) -> None:
        self.layer = control(widgets.Dropdown, "Layer", 330)
        self.colour = widgets.ToggleButtons(
            options=COLOURINGS,
            tooltips=[
                "Kept and pruned",
                "The weights",
                "Grown and dropped since the snapshot before",
                "How often each weight flipped between snapshots",
            ],
            style={"button_width": "70px"},
        )
        self.time = control(widgets.IntSlider, "Time", 300, readout=False, max=0)
        self.zoom = control(widgets.IntSlider, "Zoom", 200, readout=False)
        self.left = control(widgets.IntSlider, "Inputs", _SIDE, readout=False)
        self.top = control(widgets.IntSlider, "Outputs", _SIDE, readout=False)
        self.picture = widgets.Image(
            format="png", layout={"margin": "2px", "align_self": "flex-start"}
        )
        self._play = widgets.Play(interval=350, show_repeat=False)
        self._refresh = widgets.Button(description="Refresh", layout={"width": "80px"})
        self._title, self._step, self._caption = widgets.HTML(), widgets.Label(), widgets.HTML()
        self._grid = Grid(columns=2, width=600)
        for trait in ("value", "max"):
            widgets.link((self.time, trait), (self._play, trait))
        pane = [self.picture, self._caption, self.left, self.top]
        self.children = (
            self._title,
            row(self.layer, self.colour, self._refresh),
            row(self._play, self.time, self._step, self.zoom),
            self.message,
            row(widgets.VBox(pane, layout={"width": f"{_SIDE + 10}px"}), self._grid.widget),
        )

    def _show_recording(self) -> None:
        recording, following = self._recording, self.time.value == self.time.max
        self._title.value = f"<b>{escape(recording.title)}</b>"
        offer(self.layer, list(recording.patterns))
        self.time.max = max(0, len(recording.steps) - 1)
        if following:
            self.time.value = self.time.max
        self._show_layer()

    def _show_layer(self) -> None:
        rows, own = self._recording.rows, f"layer/{self.layer.value}"
        curves = {
            name: [
                *curve(rows, f"train/{name}", "train"),
                *curve(rows, f"eval/{name}", "validation", 1),
            ]
            for name in ("loss", "accuracy")
        }
        for label, keys in _OF_THE_LAYER.items():
            named = enumerate(keys.items(), 2)
            curves[label] = [
                s for n, (key, name) in named for s in curve(rows, f"{own}/{key}", name, n)
            ]
        recorded = sorted(curves, key=lambda label: not curves[label])  # a Sparsifier has no loss
        self._curves = {label: curves[label] for label in recorded[:_CURVES]}
        self._show_step()

    def _show_step(self) -> None:
        step, histograms = None, []
        try:
            if self.layer.value is None:
                self._say("There is no mask snapshot to show yet.")
                return
            step = self._recording.steps[self.time.value]
            self._step.value = f"step {step:,}"
            self._paint()
            histograms = self._histograms(self._frame(self.layer.value, step))
        finally:  # the curves need no snapshot
            curves = [
                Chart("step", name, own, step, note="not recorded")
                for name, own in self._curves.items()
            ]
            pairs = zip(histograms, curves, strict=False)
            self._charts = [chart for pair in pairs for chart in pair] or curves
            self._grid.show(self._charts)

    def _paint(self) -> None:
        if (name := self.layer.value) is None:
            return
        step = self._recording.steps[self.time.value]
        frame = self._frame(name, step)
        window = self._window(frame)
        picture = self._coloured(
            Painter(frame, window, self._recording.pattern(name), _SIDE), frame
        )
        picture.title, self._pictures = f"{name}, step {step}", [picture]
        self.picture.value = picture.png()
        spans = [
            f"{span.start:,} to {span.stop - 1:,} of {size:,}"
            for span, size in zip(window, frame.mask.shape, strict=True)
        ]
        sparsity = 1 - np.count_nonzero(frame.mask) / frame.mask.size
        self._caption.value = (
            f'<div style="line-height:1.6">{picture.legend()}<br>&darr; outputs {spans[0]} &emsp;'
            f"&rarr; inputs {spans[1]}<br>{escape(self._recording.patterns[name])}, "
            f"{sparsity:.1%} of the layer pruned</div>"
        )
        if not sparsity and self.colour.value != "weight":
            self._say(
                "This layer is dense here, so its mask is full. Colour by weight to see it. Unless "
                "a ramp is to come, its curves are of the mask that magnitude would give it."
            )

    def _coloured(self, painter: Painter, frame: Frame) -> Picture:
        name, colour = self.layer.value, self.colour.value
        if colour == "flips":
            return painter.flips(self._flips(name, frame.mask.shape))
        if colour == "change":
            before = self._recording.steps[max(0, self.time.value - 1)]
            earlier = self._recording.frame(name, before, with_weight=False).mask
            if earlier.shape == frame.mask.shape:
                return painter.change(earlier)
            self._say("The layer has been shrunk since the snapshot before, so this is its mask.")
        if colour == "weight" and frame.levels is not None:
            return painter.weight()
        if colour == "weight":
            self._say("This snapshot has no weights: see trainer.snapshot_megabytes.")
        return painter.mask()

    def _window(self, frame: Frame) -> Window:
        """Zooming keeps the middle of the view in place, and the view starts at a group's edge."""
        longest = max(frame.mask.shape)
        self.zoom.max = max(0, math.ceil(math.log2(longest / _CLOSEST)))
        side = max(_CLOSEST, 2 ** math.ceil(math.log2(longest)) >> self.zoom.value)
        group, spans = group_shape(self._recording.pattern(self.layer.value)) or (1, 1), []
        for slider, size, unit in zip((self.top, self.left), frame.mask.shape, group, strict=True):
            middle = slider.value + min(self._side or side, size) / 2
            slider.max, slider.disabled = max(0, size - side), size <= side
            start = min(max(0, round(middle - min(side, size) / 2)), slider.max)
            slider.value = start
            start -= start % unit if start < slider.max and unit <= side / 2 else 0
            spans.append(range(start, min(size, start + side)))
        self._side = side
        return spans[0], spans[1]

    def _histograms(self, frame: Frame) -> list[Chart]:
        kinds = frame.weight_histograms().items()
        weights = [_bars(kind, own, style) for style, (kind, own) in enumerate(kinds)]
        _, width = group_shape(self._recording.pattern(self.layer.value)) or (1, 4)
        shares = frame.group_histogram(width if width <= _WIDEST_GROUP else 4)
        common = sorted(sorted(shares, key=lambda bits: -shares[bits])[:_MOST_BARS])
        groups = [Series("groups", common, [shares[bits] for bits in common], "bars")]
        return [
            Chart("weight", "share of weights", weights, note="no weights in this snapshot"),
            Chart(
                "group's mask", "share of groups", groups if common else [], note="no whole group"
            ),
            Chart("fan-in", "share of outputs", [_bars("outputs", frame.fan_in_histogram(), 0)]),
        ]


def _bars(name: str, histogram: Histogram, style: int) -> Series:
    shares, edges = histogram
    return Series(name, ((edges[1:] + edges[:-1]) / 2).tolist(), shares.tolist(), "bars", style)
