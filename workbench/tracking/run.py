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
# With sparse storage, older runs stored these though they trained with `uniform`.
_RAN_AS_UNIFORM = ("auto", "global", "lamp", "owl")


class DamagedSummary(InputError):
    """A run's summary.json is missing, or is not one."""


class Run:
    """A run directory, finished or not. Each property reads the files afresh.

    Args:
        path: The directory. It is kept, made absolute, as `.path`.

    Example:
        >>> run = wb.train("+exp=smoke", "trainer.steps=4")
        >>> run.status, run.history[-1]["step"], wb.check_mask(run.model().blocks[0].mlp.up.weight)
        ('finished', 4, True)
    """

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
        """The status, the step, each metric's latest value and each layer's report."""
        try:
            return dict(json.loads((self.path / "summary.json").read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise DamagedSummary(
                f"{self.path} is not a run: no readable summary.json ({error})."
            ) from None

    @property
    def status(self) -> str:
        """One of "running", "finished", "failed" or "interrupted"."""
        return self.summary["status"]

    @property
    def config(self) -> dict[str, Any]:
        """The whole config, which is enough to repeat the run."""
        return read_config(self.path)

    @property
    def history(self) -> list[dict[str, float]]:
        """A dict of metrics for each logged step, with its number under `step`."""
        summary = self.summary
        rows = history.read_rows(self.path / "metrics.jsonl")
        if summary["status"] == "finished" and history.is_cut_short(rows, summary["step"]):
            warn(f"the metrics of {self.path} are cut short: they end before its last step.")
        return rows

    @property
    def metrics(self) -> "pandas.DataFrame":
        """The history as a pandas table, with a column for `step` and for each metric."""
        with needing_extra("notebooks", "Run.metrics"):
            import pandas
        rows = self.history
        return pandas.DataFrame(rows, columns=None if rows else ["step"])

    @property
    def mask_steps(self) -> list[int]:
        """The steps after which the masks were saved."""
        return steps_in(self.path / "masks")

    def masks(self, step: int | None = None) -> dict[str, Tensor]:
        """A bool tensor for each sparse parameter, by its name.

        Args:
            step: One of `mask_steps`. By default, the last.
        """
        steps = self.mask_steps
        step = max(steps, default=0) if step is None else step
        require_choice("snapshot step", str(step), map(str, steps))
        return read_snapshot(step_file(self.path / "masks", step, ".safetensors"))

    def model(self, into: nn.Module | None = None, *, trust: bool = False) -> nn.Module:
        """The model with its final weights, or those of an unfinished run's newest checkpoint.

        Args:
            into: A model to load them into, which a run whose model was given in Python needs.
                By default the config's `_target_` builds one.
            trust: Lets the config run any code. Without it, the `_target_` must be a module, a
                model zoo's factory or your own code.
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
        config = dict(yaml.load(content, LOADER))
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} has no readable config.yaml ({error}).") from None
    if config.get("storage") == "sparse" and config.get("allocation") in _RAN_AS_UNIFORM:
        config["allocation"] = "uniform"
    return config


def load_run(path: str | os.PathLike[str]) -> Run:
    """Opens a run, to read its metrics, masks and model.

    Args:
        path: A run directory, or `wandb://entity/project/id` for a run that was made with
            `wandb.artifact=true`.

    Example:
        >>> _ = wb.train("+exp=smoke", "trainer.steps=4", "out=first")
        >>> wb.load_run("first").config["trainer"]["steps"]
        4
    """
    require_type("path", path, str | os.PathLike, "the path of a run directory")
    remote = isinstance(path, str) and path.startswith(artifacts.SCHEME)
    return Run(artifacts.download(str(path)) if remote else path)
