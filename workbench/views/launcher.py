"""`wb.launcher`: choose a run from what conf/ holds, see its schedule, start it and watch."""

import functools
import os
import shlex
import threading
from html import escape
from typing import Any

import ipywidgets as widgets
import numpy as np
import yaml

from workbench._build import build, build_part
from workbench._errors import InputError, WorkbenchError, require_choice
from workbench.patterns import parse_pattern
from workbench.patterns._protocol import is_adjustable
from workbench.sparsity import methods, refusals, schedules
from workbench.tracking.run import Run
from workbench.training.config import compose_job, parse_request
from workbench.training.settings import read_settings
from workbench.views.charts import Chart, Series
from workbench.views.explorer import Explorer
from workbench.views.grid import Grid
from workbench.views.job import Job
from workbench.views.view import View, control, row

PATTERNS = (
    "2:4",
    "2:4t",
    "1:4",
    "4:8",
    "1:16",
    "64:2:8",
    "unstructured",
    "block:4x4",
    "fan_in",
    "channel",
)
_GROUPS = ("model", "data", "method", "schedule")
_POLL_SECONDS, _POINTS = 0.7, 400


def launcher(
    exp: str = "quickstart", config_dir: str | os.PathLike[str] | None = None
) -> "Launcher":
    """A form that starts runs. `config_dir` adds a folder of your own configs to the choices."""
    return Launcher(exp, [] if config_dir is None else ["--config-dir", os.fspath(config_dir)])


class Launcher(View):
    """`command` is the equivalent command line, and `run` the latest Run that it started."""

    def __init__(self, exp: str, flags: list[str]) -> None:
        super().__init__()
        self._flags, self._request = flags, parse_request(flags)
        self._compose = functools.cache(lambda *words: compose_job(self._request, words))
        self.command = ""
        self.run: Run | None = None
        self._job: Job | None = None
        self._watcher: threading.Thread | None = None
        require_choice("experiment", exp, self._files("exp"))
        self._lay_out(exp)
        self._on([self.exp], self._adopt_experiment)
        for group in ("model", "data"):
            self._on([self.groups[group]], functools.partial(self._follow, group))
        others = [self.groups["method"], self.groups["schedule"], self.pattern, self.sparsity]
        self._on([*others, self.steps, self.overrides], self._preview)
        self._on([self._start], self.start)
        self._on([self._stop], self.stop)
        with self._changing():
            self._adopt_experiment()

    def start(self) -> None:
        with self._changing():
            if self._job is not None:
                raise InputError("a run is going already. Stop it first.")
            config = self._preview()
            self._job, self.run = (
                Job([*self._flags, *self._words()], config["name"], config["out"]),
                None,
            )
            self._progress.value, self._progress.max = 0, config["trainer"]["steps"]
            self._start.disabled, self._stop.disabled = True, False
            self._say("Starting...")
            self._watcher = threading.Thread(target=self._watch, args=(self._job,), daemon=True)
            self._watcher.start()

    def stop(self) -> None:
        """The run closes as `interrupted`, and can be opened."""
        if (job := self._job) is not None:
            job.stop()

    def wait(self) -> Run | None:
        """Blocks until the run has ended, and returns it."""
        if self._watcher is not None:
            self._watcher.join()
        return self.run

    def _files(self, group: str) -> dict[str, Any]:
        return {
            p.stem: p for f in self._request.folders for p in sorted((f / group).glob("*.yaml"))
        }

    def _lay_out(self, exp: str) -> None:
        self.exp = control(
            widgets.Dropdown, "Experiment", 230, options=[*self._files("exp")], value=exp
        )
        self.groups = {
            group: control(widgets.Dropdown, group.title(), 190, options=[*self._files(group)])
            for group in _GROUPS
        }
        typed = {"continuous_update": False}
        self.pattern = control(widgets.Dropdown, "Pattern", 190, options=PATTERNS)
        self.sparsity = control(
            widgets.BoundedFloatText, "Sparsity", 130, value=0.9, max=0.999, step=0.01
        )
        self.steps = control(widgets.BoundedIntText, "Steps", 130, min=1, max=10**9)
        self.overrides = control(
            widgets.Text, "More", 420, placeholder="seed=1 optimizer.lr=1e-3", **typed
        )
        self._start = widgets.Button(description="Start", button_style="primary")
        self._stop = widgets.Button(description="Stop", disabled=True)
        self._progress, self._command = widgets.IntProgress(), widgets.HTML()
        self._grid, self._live = Grid(columns=2, width=760, row_height=160), widgets.VBox()
        groups = self.groups
        self.children = (
            row(self.exp, groups["model"], groups["data"], self.steps),
            row(groups["method"], self.pattern, self.sparsity, groups["schedule"]),
            self.overrides,
            self._grid.widget,
            self._command,
            row(self._start, self._stop, self._progress),
            self.message,
            self._live,
        )

    def _choice(self, exp: str, group: str) -> str | None:
        """The file of this group that the experiment uses."""
        target = self._compose(f"+exp={exp}")[group].get("_target_")
        files = self._files(group).items()
        return next(
            (
                n
                for n, p in files
                if (yaml.safe_load(p.read_bytes()) or {}).get("_target_") == target
            ),
            None,
        )

    def _adopt_experiment(self) -> None:
        self._start.disabled = True
        config = self._compose(f"+exp={self.exp.value}")
        for group, dropdown in self.groups.items():
            dropdown.value = self._choice(self.exp.value, group)
        own = config["pattern"] if isinstance(config["pattern"], str) else None
        self.pattern.options = list(dict.fromkeys([*PATTERNS, *filter(None, [own])]))
        self.pattern.value, self.steps.value = own, config["trainer"]["steps"]
        self.sparsity.value = config["sparsity"] or self.sparsity.value
        self._preview()

    def _follow(self, group: str) -> None:
        """A model needs data that suits it, so this moves to an experiment that has such a pair."""
        for exp in (self.exp.value, *sorted(self.exp.options, key=len)):
            try:
                found = self._choice(exp, group) == self.groups[group].value
            except InputError:  # which choosing that experiment will show
                continue
            if found:
                self.exp.value = exp
                for other in ("model", "data"):
                    self.groups[other].value = self._choice(exp, other)
                break
        self._preview()

    def _words(self) -> list[str]:
        """Only what differs from the experiment."""
        exp, pattern = self.exp.value, self.pattern.value
        config = self._compose(f"+exp={exp}")
        fixed = bool(pattern) and not is_adjustable(parse_pattern(pattern))
        self.sparsity.layout.display = "none" if fixed else None
        pairs = {g: (d.value, self._choice(exp, g)) for g, d in self.groups.items()} | {
            "pattern": (pattern or config["pattern"], config["pattern"]),
            "sparsity": (None if fixed else self.sparsity.value, config["sparsity"]),
            "allocation": ("uniform" if fixed else config["allocation"], config["allocation"]),
            "trainer.steps": (self.steps.value, config["trainer"]["steps"]),
        }
        changed = [
            f"{k}={'null' if new is None else new}" for k, (new, old) in pairs.items() if new != old
        ]
        try:
            return [f"+exp={exp}", *changed, *shlex.split(self.overrides.value)]
        except ValueError as error:
            raise InputError(f"cannot read the further overrides: {error}.") from None

    def _preview(self) -> dict[str, Any]:
        self._start.disabled, self._charts = True, [Chart("step", "sparsity", note="")]
        try:
            words = self._words()
            self.command = shlex.join(["python", "-m", "workbench.run", *self._flags, *words])
            self._command.value = f"<code>{escape(self.command)}</code>"
            config = self._compose(*words)
            self._charts = schedule_charts(config)
        finally:
            self._grid.show(self._charts)
        self._start.disabled = self._job is not None
        return config

    def _watch(self, job: Job) -> None:
        explorer, ended = None, False
        try:
            while not ended:
                ended = job.ends_within(_POLL_SECONDS)
                if explorer is None and (job.path / "summary.json").exists():
                    self.run = Run(job.path)
                    self._live.children = (explorer := Explorer(self.run),)
                    self._say("")
                if explorer is not None and self.run is not None:
                    explorer.refresh()
                    self._progress.value = self.run.summary["step"]
        except WorkbenchError as error:  # the folder was moved, say; the run goes on
            self._say(str(error), bad=True)
            job.ends_within(None)
        finally:
            with self._changing():
                self._job, self._stop.disabled = None, True
                self._preview()
                self._say(*job.outcome())


def schedule_charts(config: dict[str, Any]) -> list[Chart]:
    """Refuses a method, a pattern and a schedule that do not go together."""
    settings = read_settings(config)
    method = methods.make_method(build("method", settings.method, may_be_function=True))
    pattern = parse_pattern(build_part("pattern", settings.pattern), settings.sparsity)
    schedule = schedules.make_schedule(
        build_part("schedule", settings.schedule), method.default_schedule()
    )
    refusals.check_pattern(method, schedule, pattern, "the model")
    total = settings.trainer.steps
    timeline = schedule._timeline(total, pattern.sparsity)
    steps = np.unique(np.linspace(0, total, _POINTS).round().astype(int)).tolist()
    sparse = [method._prunes and timeline.share(step) > 0 for step in steps]
    due = [timeline.pattern(s, pattern).sparsity * on for s, on in zip(steps, sparse, strict=True)]
    series = [Series("sparsity", steps, due)]
    if isinstance(method, methods.RigL):
        drops = [
            method.drop_fraction * timeline.drop_factor(s) * on
            for s, on in zip(steps, sparse, strict=True)
        ]
        series.append(Series("drop fraction", steps, drops, style=1))
    rate = build("lr_schedule", settings.lr_schedule)
    factors = [rate(*method._rate_clock(timeline, step, total)) for step in steps[:-1]]
    return [
        Chart("step", "scheduled sparsity", series, shares=True),
        Chart(
            "step",
            "learning rate factor",
            [Series("rate", steps[:-1], factors, style=2)],
            shares=True,
        ),
    ]
