"""`hydra/sweeper=optuna`: Hydra's plug-in chooses the values, and they run as a sweep's jobs do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hydra.errors import HydraException
from omegaconf import DictConfig

from workbench._errors import InputError, TrainingError, require_int, require_number, warn
from workbench._internals.hydra import optuna_sweeper
from workbench.tracking.run import Run
from workbench.training.config.compose import Request
from workbench.training.config.yaml_values import literal
from workbench.training.sweep import multirun as sweep
from workbench.training.sweep.expansion import MOST_JOBS, parse_override, require_few
from workbench.training.sweep.jobs import SweepJob

_GOALS = {"maximise": "maximize", "minimise": "minimize"}  # our keys, and Optuna's directions


def run_search(request: Request, config: DictConfig) -> None:
    options = config.hydra.sweeper
    if not options._target_.endswith(".OptunaSweeper"):
        raise InputError(f"the sweepers are basic and optuna, and not {options._target_}.")
    goal, metric = _goal(config)
    words = {sweep.key_of(word): word for word in sweep.words_for_jobs(request, config)}
    searched = [word for word in words.values() if parse_override(word).is_sweep_override()]
    _check(options, searched)
    fixed = [word for word in words.values() if word not in searched]
    options.direction, options.params = _GOALS[goal], None
    if options.sampler.get("seed", 0) is None:
        options.sampler.seed = 0  # the same command then asks for the same jobs, and skips them
    trials = _Trials(request, config, [*fixed, f"~{goal}"], metric)
    try:
        with sweep.resumable():
            optuna_sweeper(config, trials).sweep(searched)
    except _TooManyFailures:
        warn(
            "the search ends at a failed job. To go on past such jobs, "
            "set hydra.sweeper.max_failure_rate=1."
        )
    except InputError:
        raise
    except (ValueError, HydraException) as error:
        if not trials.jobs:
            raise InputError(f"Optuna refuses this search: {error}") from None
        if trials.scores:  # with none, it has no best trial to report
            raise
    if trials.scores:
        best = (max if goal == "maximise" else min)(trials.scores, key=trials.scores.__getitem__)
        job = trials.jobs[best]
        print(f"\nThe best {metric} is {trials.scores[best]:.4g}, of {job}, in {job.path}")
    sweep.conclude(trials.jobs, trials.causes)


def _goal(config: DictConfig) -> tuple[str, str]:
    if len(goals := [key for key in _GOALS if key in config]) != 1:
        raise InputError(
            "a search needs one metric to go by, such as +maximise=eval/accuracy or "
            "+minimise=eval/loss."
        )
    goal, direction = goals[0], config.hydra.sweeper.direction
    if not str(metric := config[goal]).startswith("eval/"):
        raise InputError(f"only a validation metric, eval/..., may choose, and not {metric!r}.")
    if getattr(direction, "name", direction) not in ("minimize", _GOALS[goal]):  # or the default
        raise InputError(f"{goal} gives the direction, so leave out hydra.sweeper.direction.")
    return goal, metric


def _check(options: DictConfig, searched: Sequence[str]) -> None:
    for key in ("n_trials", "n_jobs"):
        require_int(f"hydra.sweeper.{key}", options[key], most=MOST_JOBS)
    require_number("hydra.sweeper.max_failure_rate", options.max_failure_rate, 0, 1)
    if not (searched or options.search_space or options.custom_search_space):
        raise InputError("there is nothing to search. Add 'optimizer.lr=interval(0.001,0.01)'.")
    parsed = list(map(parse_override, searched))
    for own in parsed:
        if own.key_or_group in ("seed", *_GOALS):
            raise InputError(f"{own.input_line}: a search would pick the luckiest. Give one.")
        if own.value_type is not None and own.value_type.name == "GLOB_CHOICE_SWEEP":
            raise InputError(f"{own.input_line}: Optuna takes no glob. List the choices.")
        if getattr(own.value(), "shuffle", False):
            require_few([own])
    if options.storage is not None:  # the plug-in needs Optuna 2, which fails on SQLAlchemy 2
        raise InputError(
            "leave out hydra.sweeper.storage. The runs are the search's record, and the same "
            "command goes on from them."
        )
    if options.sampler._target_.endswith(".GridSampler"):
        raise InputError("for a grid, leave out hydra/sweeper=optuna: -m runs every combination.")


class _TooManyFailures(TrainingError):
    pass


@dataclass(frozen=True)
class _Result:
    """The plug-in reads it once to score a trial, and again to raise if too many have failed."""

    score: float | None

    @property
    def return_value(self) -> float:
        if self.score is None:
            raise _TooManyFailures("the job failed")
        return self.score


class _Trials:
    """What the plug-in takes for a launcher. Jobs are numbered in the order of its trials."""

    def __init__(self, request: Request, config: DictConfig, fixed: list[str], metric: str) -> None:
        self._request, self._config, self._fixed, self._metric = request, config, fixed, metric
        self.jobs: list[SweepJob] = []
        self.scores: dict[int, float] = {}
        self.causes: dict[int, str] = {}

    def launch(self, chosen: Sequence[Sequence[str]], initial_job_idx: int) -> list[_Result]:
        overrides = [[*own, *self._fixed] for own in chosen]
        names = [{sweep.key_of(word): word.partition("=")[2] for word in own} for own in chosen]
        jobs, causes = sweep.run_jobs(self._request, overrides, names, True, self.jobs)
        self.jobs += jobs
        self.causes |= causes
        for job in (job for job in jobs if job.number not in causes):
            if math.isfinite(score := self._score(job)):
                self.scores[job.number] = score
            else:
                self.causes[job.number] = f"its {self._metric} is {score}"
        folder = sweep.results_folder(self.jobs)  # for the plug-in's optimization_results.yaml
        folder.mkdir(parents=True, exist_ok=True)
        self._config.hydra.sweep.dir = literal(str(folder))
        return [_Result(self.scores.get(job.number)) for job in jobs]

    def _score(self, job: SweepJob) -> float:
        if self._metric not in (metrics := Run(job.path).summary["metrics"]):
            there = ", ".join(name for name in metrics if name.startswith("eval/"))
            raise InputError(f"{job} has no {self._metric}, only {there}.")
        return metrics[self._metric]
