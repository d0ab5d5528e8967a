"""A plotly figure in the browser.

anywidget drops every message to a widget whose script took over two seconds to load, as plotly's
does on a busy machine. So this widget is never sent any: the figure travels in a stock widget that
is not shown, and so does plotly.js, once for each kernel.
"""

import json
from importlib import resources
from typing import Any, ClassVar

import anywidget
import ipywidgets as widgets
import traitlets

_SCRIPT = """
function load(source) {
  const parts = ["const module = {exports: {}};", source, "\\nexport default module.exports;"];
  return import(URL.createObjectURL(new Blob(parts, {type: "text/javascript"})));
}

async function render({model, el}) {
  const carrier = (name) => model.widget_manager.get_model(model.get(name).split("IPY_MODEL_")[1]);
  const [library, figure] = await Promise.all([carrier("_library"), carrier("_figure")]);
  const plotly = (await (globalThis.workbenchPlotly ??= load(library.get("value")))).default;
  const draw = () => plotly.react(el, JSON.parse(figure.get("value")));
  figure.on("change:value", draw);
  draw();
  return () => {
    figure.off("change:value", draw);
    plotly.purge(el);
  };
}

export default {render};
"""


class Plot(anywidget.AnyWidget):
    _esm = _SCRIPT
    _library = traitlets.Instance(widgets.Label).tag(sync=True, **widgets.widget_serialization)
    _figure = traitlets.Instance(widgets.Label).tag(sync=True, **widgets.widget_serialization)
    _shared: ClassVar[Any] = None

    def __init__(self, data: list[dict[str, Any]], layout: dict[str, Any]) -> None:
        if Plot._shared is None or Plot._shared.comm is None:  # `Widget.close_all` closes it
            script = resources.files("plotly") / "package_data" / "plotly.min.js"
            Plot._shared = widgets.Label(script.read_text("utf-8"))
        super().__init__(_library=Plot._shared, _figure=widgets.Label())
        self.draw(data, layout)

    def draw(self, data: list[dict[str, Any]], layout: dict[str, Any]) -> None:
        figure = {"data": data, "layout": layout, "config": {"displaylogo": False}}
        self._figure.value = json.dumps(figure, separators=(",", ":"), allow_nan=False)
