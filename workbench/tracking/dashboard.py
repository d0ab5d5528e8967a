"""The saved W&B workspace: its sections, their panels, and the metric behind each."""

from typing import Any

from workbench._errors import InputError, needing_extra

_SECTIONS = {
    "Accuracy": ("eval/accuracy", "eval/loss", "train/accuracy", "train/loss", "train/lr"),
    "Throughput": ("speed/samples_per_s", "speed/step_ms"),
    "Mask statistics": (
        *("mask/sparsity", "mask/effective_sparsity", "mask/flip_rate", "mask/first_overlap"),
        *("mask/ever_active", "mask/kept_energy", "mask/dead_neurons", "mask/group_entropy"),
    ),
}
_OF_EACH_LAYER = ("sparsity", "flip_rate", "kept_energy")


def workspace(entity: str, project: str, name: str) -> Any:
    """Building it validates it, and needs no account."""
    with needing_extra("dashboard", "the dashboard"):
        import wandb_workspaces.reports.v2 as reports
        import wandb_workspaces.workspaces as workspaces

    sections: dict[str, list[Any]] = {
        title: [reports.LinePlot(title=key, x="step", y=[key]) for key in keys]
        for title, keys in _SECTIONS.items()
    }
    accuracy, speed = map(reports.SummaryMetric, ("eval/accuracy", "speed/samples_per_s"))
    sections["Throughput"] += [
        reports.BarPlot(
            title="Speed over dense", metrics=[reports.SummaryMetric("speed/vs_dense")]
        ),
        reports.ScatterPlot(title="Accuracy against speed", x=speed, y=accuracy),
    ]
    sections["Layers"] = [
        *(
            reports.LinePlot(
                title=f"{key} of each layer", x="step", metric_regex=f"^layer/.*/{key}$"
            )
            for key in _OF_EACH_LAYER
        ),
        reports.MediaBrowser(title="Whole masks", media_keys=["masks/overview"]),
        reports.MediaBrowser(title="Their corners", media_keys=["masks/corner"]),
        reports.WeavePanelSummaryTable(table_name="layer_table"),
    ]
    try:
        return workspaces.Workspace(
            entity=entity,
            project=project,
            name=name,
            sections=[
                workspaces.Section(name=t, panels=p, is_open=True) for t, p in sections.items()
            ],
            settings=workspaces.WorkspaceSettings(x_axis="step"),
        )
    except ValueError as error:
        raise InputError(f"wandb-workspaces refused the workspace: {error}") from None


def outline(built: Any) -> list[tuple[str, str, str, list[str]]]:
    """For each panel of a workspace: its section, kind, title and metrics. A metric that starts
    with ^ is a regular expression."""
    panels = [(section.name, panel) for section in built.sections for panel in section.panels]
    return [
        (name, type(p).__name__, getattr(p, "title", None) or "", _metrics(p)) for name, p in panels
    ]


def _metrics(panel: Any) -> list[str]:
    found: list[Any] = []
    for field in ("x", "y", "metrics", "metric_regex", "media_keys", "table_name"):
        value = getattr(panel, field, None) or []
        found += [
            getattr(own, "name", own) for own in (value if isinstance(value, list) else [value])
        ]
    return found
