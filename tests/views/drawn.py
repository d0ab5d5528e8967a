import json

import plotly.graph_objects as go


def drawn(view):
    """What the browser is sent, once plotly has checked it against its schema."""
    figure = json.loads(view._grid.widget._figure.value)
    return go.Figure(figure["data"], figure["layout"])
