"""`-m`: checks every job, launches those that have not finished, and sums up over seeds."""

import contextlib
import dataclasses
import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from workbench._errors import InputError, TrainingError, about
from workbench.tracking.directory import mark_dead
from workbench.training.config.compose import Request, compose_with_hydra
from workbench.training.launch import check, resolve
from workbench.training.sweep import table as sweep_table
from workbench.training.sweep.expansion import expand, first_job
from workbench.training.sweep.jobs import HIDDEN, SweepJob, digest, job_label, place, reserve
from workbench.training.sweep.launchers import Launcher

# The run directory holds all of a run, so Hydra is to make no folders or logs of its own.
_QUIET = (
    "hydra.output_subdir=null",
    "hydra.sweep.subdir=.",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
)


def asks_for_a_sweep(request: Request, config: DictConfig) -> bool:
    """By `-m`, or by `hydra.mode: MULTIRUN` in a file."""
    return request.multirun or config.hydra.mode is RunMode.MULTIRUN


def run_sweep(request: Request, config: DictConfig) -> None:
    words = words_for_jobs(request, config)
    overrides = expand(dataclasses.replace(request, overrides=words, multirun=True))
    with resumable():
        jobs, causes = run_jobs(request, overrides, differences(overrides))
    conclude(jobs, causes)


@contextlib.contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("\nTo go on with the sweep, run the same command again.", flush=True)
        raise


def conclude(jobs: Sequence[SweepJob], causes: dict[int, str]) -> None:
    """Prints and writes the table, and raises if any job failed."""
    jobs = list({job.path: job for job in jobs}.values())
    _sum_up(jobs)
    if causes:
        lines = (f"\n  {job}: {causes[job.number]}" for job in jobs if job.number in causes)
        raise TrainingError(
            f"{len(causes)} of the sweep's {len(jobs)} jobs failed. "
            f"The same command tries them again.{''.join(lines)}"
        )


def run_jobs(
    request: Request,
    overrides: Sequence[Sequence[str]],
    names: Sequence[dict[str, str]],
    shared_out: bool = False,
    earlier: Sequence[SweepJob] = (),
) -> tuple[list[SweepJob], dict[int, str]]:
    """Returns the job for each list of overrides, and by number the cause of each failure.

    The request says which launcher to use. With `shared_out`, `out` is never one run's own folder.
    The jobs join the sweep of the `earlier` ones, and are numbered on from them.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise InputError("a sweep cannot run under torchrun. Start one torchrun for each job.")
    config = with_hydra(request)
    launcher = Launcher(config, request.code_folders)
    configs = []
    for number, (words, name) in enumerate(zip(overrides, names, strict=True), len(earlier)):
        with about(job_label(number, name)):
            configs.append(resolve(request, words))
    # Were values added, a lone job's `out` would be shared, unless it depends on them.
    one_out = shared_out or (len(configs) == 1 and not OmegaConf.is_interpolation(config, "out"))
    plan = configs, names, one_out, earlier
    for job in place(*plan):
        if not (job.begun or launcher.remote):
            _check(job)
    with _writing():
        while not reserve(jobs := place(*plan)):
            pass
    distinct = _distinct(jobs)
    pending = _unfinished(list(distinct.values()))
    errors = launcher.launch(pending, _logs(jobs[0])) if pending else {}
    causes = {j.number: errors.get(j.number) or "it stopped" for j in pending if not j.finished}
    for job in (job for job in pending if job.number in causes):
        mark_dead(job.path, causes[job.number])
    return [distinct[job.path] for job in jobs], causes


def _logs(job: SweepJob) -> Path:
    return job.path.parent / HIDDEN / job.sweep


def with_hydra(request: Request) -> DictConfig:
    """The first job's config, which holds Hydra's settings for them all."""
    words = first_job(request)
    if "hydra/sweeper=optuna" in words and importlib.util.find_spec("optuna") is None:
        raise InputError('Optuna is not installed. In the checkout, run: pip install ".[sweeps]"')
    if any(key_of(word) == "resume" for word in words):  # the others are for the stored config
        words = [word for word in words if for_launcher(word)]
    return compose_with_hydra(request, [*_QUIET, *words])


def words_for_jobs(request: Request, config: DictConfig) -> list[str]:
    words = [f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()]
    return words + [word for word in request.overrides if not for_launcher(word)]


def key_of(word: str) -> str:
    return word.partition("=")[0].lstrip("+")


def _value(word: str) -> str:
    """As it was typed, without the backslashes that Hydra adds."""
    return re.sub(r"\\(.)", r"\1", word.partition("=")[2])


def for_launcher(word: str) -> bool:
    return key_of(word).startswith(("hydra.", "hydra/")) and key_of(word) != "hydra.searchpath"


def differences(overrides: Sequence[Sequence[str]]) -> list[dict[str, str]]:
    """Of each job's overrides, those that not all jobs share."""
    common = set.intersection(*map(set, overrides))
    return [{key_of(w): _value(w) for w in own if w not in common} for own in overrides]


def _check(job: SweepJob) -> None:
    """Refused input stops the sweep. Any other error comes again, as that one job's failure."""
    try:
        with about(str(job)):
            check(job.to_launch)
    except InputError:
        raise
    except Exception:
        return


def _distinct(jobs: Sequence[SweepJob]) -> dict[Path, SweepJob]:
    by_path: dict[Path, SweepJob] = {}
    for job in jobs:
        if (first := by_path.setdefault(job.path, job)) is not job:
            if digest(first.config) != digest(job.config):
                raise InputError(f"{first} and {job} would both write to {job.path}.")
            print(f"{job}: left out, since it is the same run as {first}")
    return by_path


def _unfinished(jobs: Sequence[SweepJob]) -> list[SweepJob]:
    pending = []
    for job in jobs:
        if job.finished:
            print(f"{job}: skipped, since it has finished in {job.path}")
        else:
            pending.append(job)
    if len(pending) < len(jobs):
        print("To run one afresh, delete its folder. To run all afresh, give a new out=FOLDER.")
    return pending


def results_folder(jobs: Sequence[SweepJob]) -> Path:
    outs, folder = {job.config.out for job in jobs}, jobs[0].path.parent
    own = all(out is not None and Path(out).expanduser().absolute() == folder for out in outs)
    return folder if own else _logs(jobs[0])


def _sum_up(jobs: Sequence[SweepJob]) -> None:
    rows, path = sweep_table.over_seeds(jobs), results_folder(jobs) / "sweep.csv"
    print(f"\n{jobs[0].sweep}: mean ± standard deviation over seeds\n{sweep_table.as_text(rows)}")
    with _writing():
        path.parent.mkdir(parents=True, exist_ok=True)
        sweep_table.write_csv(rows, path)
    print(f"The table is in {path}", flush=True)


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to the sweep's folder ({error}).") from None
