"""Runs one job of a sweep, in whichever process a launcher has put it."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from workbench._errors import WorkbenchError
from workbench.training.config.compose import make_importable
from workbench.training.launch import launch
from workbench.training.sweep.jobs import SweepJob

_POLL_SECONDS = 0.2


def run_job(job: SweepJob) -> str | None:
    """Returns why the job failed, if it did."""
    if job.finished:  # a requeued job, or one that was submitted twice
        return None
    print(f"\n{job}: {'resuming' if job.begun else 'starting'} {job.path}", flush=True)
    try:
        launch(job.to_launch, sweep=job.sweep)
    except WorkbenchError as error:
        print(f"error: {error}", file=sys.stderr)
        return str(error)
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and "SUBMITIT_FOLDER" in os.environ:
            raise  # how submitit leaves, to be requeued
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"
    return None


@dataclass(frozen=True)
class Worker:
    """Runs jobs in a process that a launcher has made."""

    code_folders: list[Path]
    threads: int | None
    stop_file: Path | None = None  # the command makes it when it is told to stop
    notice_after: float | None = None  # under submitit, the seconds until its time is nearly up

    def __call__(self, job: SweepJob) -> str | None:
        make_importable(self.code_folders)
        torch.set_num_threads(self.threads or min(torch.get_num_threads(), _cores()))
        if self.notice_after is not None:
            from workbench._internals.submitit import time_out_only_after  # which is an extra

            time_out_only_after(self.notice_after)
        if self.stop_file is None:
            return run_job(job)
        with contextlib.suppress(KeyboardInterrupt), _stopped_by(self.stop_file):
            if not self.stop_file.exists():
                return run_job(job)
        return "it was interrupted"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextlib.contextmanager
def _stopped_by(stop_file: Path) -> Iterator[None]:
    """The file, Ctrl-C and SIGTERM interrupt the job, and never end the process: if one of its
    workers dies, joblib kills the others before they can write a checkpoint."""
    over = threading.Event()

    def stop(number: int, frame: object) -> None:
        if not over.is_set():
            over.set()
            raise KeyboardInterrupt

    def watch() -> None:
        while not over.wait(_POLL_SECONDS):
            if stop_file.exists():
                return signal.raise_signal(signal.SIGTERM)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
