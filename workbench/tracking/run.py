"""Reads a run directory. docs/formats.md describes it."""

import json
import os
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from torch import Tensor, nn

from workbench._errors import InputError, needing_extra, require_choice, require_type, warn
from workbench._files import other_format
from workbench._table import html_table
from workbench._yaml import LOADER, require_bounded
from workbench.tracking import artifacts, history
from workbench.tracking import trust as trusting
from workbench.tracking.configs import flattened
from workbench.tracking.rebuild import rebuilt
from workbench.tracking.snapshots import read_snapshot, step_file, steps_in

if TYPE_CHECKING:
    import pandas

FORMAT = 1
HEADLINES = (
    "eval/accuracy",
    "test/accuracy",
    "eval/loss",
    "mask/sparsity",
    "speed/samples_per_s",
    "speed/vs_dense",
)


class DamagedSummary(InputError):
    """A run's summary.json is missing, or is not one."""


class Run:
    """A run directory, finished or not. Each property reads the files afresh."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        summary = self.summary
        if "format" in summary and (found := summary["format"]) != FORMAT:
            raise other_format(self.path, found, FORMAT)
        kinds = {"format": int, "status": str, "step": int, "metrics": dict, "layers": dict}
        for key, kind in kinds.items():
            if not isinstance(summary.get(key), kind):
                raise DamagedSummary(
                    f"{key} in {self.path / 'summary.json'} must be a {kind.__name__}, not "
                    f"{summary.get(key)!r}."
                )

    @property
    def summary(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / "summary.json").read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise DamagedSummary(
                f"{self.path} is not a run: no readable summary.json ({error})."
            ) from None

    @property
    def status(self) -> str:
        return self.summary["status"]

    @property
    def config(self) -> dict[str, Any]:
        return read_config(self.path)

    @property
    def history(self) -> list[dict[str, float]]:
        """The rows of metrics.jsonl, less a last line that is still being written."""
        summary = self.summary
        rows = history.read_rows(self.path / "metrics.jsonl")
        if summary["status"] == "finished" and history.is_cut_short(rows, summary["step"]):
            warn(f"the metrics of {self.path} are cut short: they end before its last step.")
        return rows

    @property
    def metrics(self) -> "pandas.DataFrame":
        """The same rows, with a column for `step` and for each metric."""
        with needing_extra("notebooks", "Run.metrics"):
            import pandas
        rows = self.history
        return pandas.DataFrame(rows, columns=None if rows else ["step"])

    @property
    def mask_steps(self) -> list[int]:
        return steps_in(self.path / "masks")

    def masks(self, step: int | None = None) -> dict[str, Tensor]:
        """The snapshot taken after `step`, one of `mask_steps`. By default, the last."""
        steps = self.mask_steps
        step = max(steps, default=0) if step is None else step
        require_choice("snapshot step", str(step), map(str, steps))
        return read_snapshot(step_file(self.path / "masks", step, ".safetensors"))

    def model(self, into: nn.Module | None = None, *, trust: bool = False) -> nn.Module:
        """The model with its final weights, or an unfinished run's newest checkpoint.

        It is built by the config's `_target_`. Without `trust`, that must be a module, a model
        zoo's factory or your own code. For a model that was given in Python, pass one to load
        `into`.
        """
        require_type("into", into, nn.Module | None, "a torch.nn.Module")
        require_type("trust", trust, bool, "True or False")
        with trusting.granted(trust):
            return rebuilt(self.path, self.config, self.summary, into)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        summary = self.summary
        return f"Run({str(self.path)!r}: {summary['status']} at step {summary['step']})"

    def _repr_html_(self) -> str:
        try:
            summary, config = self.summary, flattened(self.config)
        except InputError as error:
            return f"<p>{escape(str(error))}</p>"
        metrics = summary.get("metrics", {})
        facts = {key: config.get(key) for key in ("model", "data", "method", "pattern", "seed")}
        facts |= {key: metrics[key] for key in HEADLINES if key in metrics}
        columns = ("pattern", "backend", "sparsity", "skipped", "note")
        layers = [(name, *map(own.get, columns)) for name, own in summary.get("layers", {}).items()]
        state = f"{summary['status']} at step {summary['step']}. {summary.get('error', '')}"
        return (
            f"<p><b>{escape(self.path.name)}</b>: {escape(state)}</p>"
            f"{html_table([list(facts), list(facts.values())])}"
            f"<details><summary>{len(layers)} layers</summary>"
            f"{html_table([('layer', *columns), *layers])}</details>"
        )


def read_config(path: Path) -> dict[str, Any]:
    try:
        require_bounded(content := (path / "config.yaml").read_bytes(), Path("config.yaml"))
        return dict(yaml.load(content, LOADER))
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} has no readable config.yaml ({error}).") from None


def load_run(path: str | os.PathLike[str]) -> Run:
    """From a run directory, or from `wandb://entity/project/id` if it was uploaded as an
    artifact."""
    require_type("path", path, str | os.PathLike, "the path of a run directory")
    remote = isinstance(path, str) and path.startswith(artifacts.SCHEME)
    return Run(artifacts.download(str(path)) if remote else path)
