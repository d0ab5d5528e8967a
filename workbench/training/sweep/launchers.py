"""Hands a sweep's jobs to Hydra's launchers, and makes up for what each of them leaves undone."""

import contextlib
import os
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig

from workbench._errors import InputError, require_int, say, warn
from workbench._internals.hydra import as_written, launch
from workbench.training.config.yaml_values import literal
from workbench.training.sweep.jobs import SweepJob
from workbench.training.sweep.worker import Worker, run_job

Errors = dict[int, str | None]  # by job number
_HYDRAS_OWN_FOLDER = "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}"
_LOCAL_SIGNAL_DELAY = 30  # submitit's default
_EARLY_SECONDS = 180  # Slurm may signal a minute early, and a job takes time to start


class Launcher:
    """The one that `config.hydra.launcher` describes."""

    def __init__(self, config: DictConfig, code_folders: list[Path]) -> None:
        self._config, self._code_folders = config, code_folders
        self._options = config.hydra.launcher
        self._kind = self._options._target_.rpartition(".")[2]
        for key in ("nodes", "tasks_per_node"):
            if self._options.get(key, 1) != 1:
                raise InputError(
                    f"a sweep's job is one process, so hydra.launcher.{key} must be 1."
                )
        if self._kind == "JoblibLauncher" and self._options.n_jobs >= 0:
            require_int("hydra.launcher.n_jobs", self._options.n_jobs)
        if self._kind == "SlurmLauncher" and shutil.which("srun") is None:
            raise InputError(
                "hydra/launcher=submitit_slurm needs Slurm, and there is no srun on the PATH. "
                "To run the jobs here, use hydra/launcher=submitit_local."
            )

    @property
    def remote(self) -> bool:
        """Whether jobs run on other machines, which may have GPUs and data that this one lacks."""
        return self._kind not in ("BasicLauncher", "JoblibLauncher", "LocalLauncher")

    def launch(self, jobs: Sequence[SweepJob], logs: Path) -> Errors:
        hydra = self._config.hydra
        hydra.job.chdir = False  # paths in a config start from where the command was typed
        if as_written(hydra.sweep, "dir") == _HYDRAS_OWN_FOLDER:
            hydra.sweep.dir = literal(str(logs))
        if self._kind == "BasicLauncher":
            return self._through_hydra(jobs, run_job)
        if self._kind == "JoblibLauncher":
            return self._through_joblib(jobs)
        threads = self._options.get("cpus_per_task")
        if self._kind == "LocalLauncher":  # which starts every job at once
            threads = threads or _share_of_cores(len(jobs))
        if self._kind == "SlurmLauncher" and not self._options.max_num_timeout:
            warn(
                f"a job that reaches timeout_min={self._options.timeout_min} will not be requeued. "
                "To have it go on, add hydra.launcher.max_num_timeout=20."
            )
        say(f"submitting {len(jobs)} jobs, and waiting. Their logs are in {hydra.sweep.dir}")
        if self._kind not in ("LocalLauncher", "SlurmLauncher"):
            return self._through_hydra(jobs, Worker(self._code_folders, threads))
        from workbench._internals.submitit import waiting_for_all  # which is an extra

        worker = Worker(self._code_folders, threads, notice_after=self._notice())
        with waiting_for_all():
            return self._through_hydra(jobs, worker)

    def _notice(self) -> float:
        """The seconds into a job after which submitit's signal is taken to mean its time limit."""
        delay = self._options.get("signal_delay_s", _LOCAL_SIGNAL_DELAY)
        return 60 * self._options.timeout_min - delay - _EARLY_SECONDS

    def _through_joblib(self, jobs: Sequence[SweepJob]) -> Errors:
        import joblib

        if (width := joblib.effective_n_jobs(self._options.n_jobs)) == 1:
            return self._through_hydra(jobs, run_job)  # in this very process
        errors: Errors = {}
        batches = [list(jobs)]
        with _stopping_workers_first() as stop_file:
            while batches and not stop_file.exists():
                batch = batches.pop(0)
                at_once = min(width, len(batch))
                self._options.n_jobs = max(at_once, 2)
                worker = Worker(self._code_folders, _share_of_cores(at_once), stop_file)
                try:
                    errors |= self._through_hydra(batch, worker)
                except BrokenExecutor:
                    # When a worker dies joblib kills the others, and does not say whose job it was.
                    if len(batch) == 1:
                        errors[batch[0].number] = "its process crashed or was killed"
                    elif left := [job for job in batch if not job.finished]:
                        say("a job's process died. The unfinished jobs go on in smaller groups")
                        batches += filter(None, (left[::2], left[1::2]))
        return errors

    def _through_hydra(
        self, jobs: Sequence[SweepJob], work: Callable[[SweepJob], str | None]
    ) -> Errors:
        texts = [job.to_text() for job in jobs]
        results = launch(self._config, lambda text: work(SweepJob.from_text(text)), texts)
        return {job.number: _cause(own) for job, own in zip(jobs, results, strict=True)}


def _cause(result: Any) -> str | None:
    """Hydra raises here what a job raised outside its run, such as a failed import on its node."""
    try:
        return result if isinstance(result, str) else result.return_value
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _share_of_cores(at_once: int) -> int:
    """OMP_NUM_THREADS, if it is set, is for each job."""
    threads = torch.get_num_threads()
    return threads if "OMP_NUM_THREADS" in os.environ else max(1, threads // at_once)


@contextlib.contextmanager
def _stopping_workers_first() -> Iterator[Path]:
    """Holds back a first Ctrl-C or SIGTERM, at which joblib would kill its workers outright."""
    received: list[int] = []

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def hold(number: int, frame: object) -> None:
        received.append(number)
        stop_file.touch()
        restore()

    with tempfile.TemporaryDirectory() as folder:
        stop_file = Path(folder, "stop")
        before = {number: signal.signal(number, hold) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield stop_file
        finally:
            restore()
    for number in received:
        signal.raise_signal(number)
