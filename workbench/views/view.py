"""What the widgets have in common."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from html import escape
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from workbench._errors import WorkbenchError
from workbench.views.charts import RED, Chart
from workbench.views.pictures import Picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class View(widgets.VBox):
    """Jupyter hides an exception in a callback, so each is shown in `message`."""

    _figure_columns = 3

    def __init__(self) -> None:
        super().__init__()
        self.add_class("tex2jax_ignore").add_class("mathjax_ignore")
        self.message = widgets.HTML()
        self._charts: list[Chart] = []
        self._pictures: list[Picture] = []
        self._lock = threading.RLock()
        self._busy = False

    def figure(self) -> "Figure":
        """What the view shows now, as a matplotlib figure: `view.figure().savefig("x.pdf")`."""
        from workbench.views import paper  # matplotlib takes half a second to import

        return paper.figure(self._charts or [Chart("", "")], self._figure_columns, self._pictures)

    def _say(self, text: str, bad: bool = False) -> None:
        colour = f"color:{RED}" if bad else ""
        self.message.value = text and f'<span style="{colour}">{escape(text)}</span>'

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """The controls that are set in here call nobody back."""
        with self._lock:
            busy, self._busy = self._busy, True
            try:
                self._say("")
                yield
            except WorkbenchError as error:
                self._say(str(error), bad=True)
            except Exception as error:
                self._say(f"{type(error).__name__}: {error}", bad=True)
                raise
            finally:
                self._busy = busy

    def _on(self, controls: list[Any], work: Callable[[], object]) -> None:
        def react(_: object) -> None:
            with self._lock:
                if not self._busy:
                    with self._changing():
                        work()

        for control in controls:
            if isinstance(control, widgets.Button):
                control.on_click(react)
            else:
                control.observe(react, "value")


def control(kind: Any, label: str, width: int, **options: Any) -> Any:
    layout = {"width": f"{width}px"}
    return kind(description=label, layout=layout, style={"description_width": "initial"}, **options)


def row(*children: Any, **layout: str) -> widgets.HBox:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "grid_gap": "0 10px", **layout})


def offer(selector: Any, options: list[Any], otherwise: int = 0) -> None:
    """Changes a dropdown's options, and keeps its choice if that is still among them."""
    if list(selector.options) != options:
        chosen, selector.options = selector.value, options
        if options:
            selector.value = chosen if chosen in options else options[otherwise]
