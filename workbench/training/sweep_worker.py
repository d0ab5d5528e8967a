"""Runs one job of a sweep, in whichever process a launcher has put it."""

import contextlib
import os
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from workbench._errors import WorkbenchError
from workbench.training.config import make_importable
from workbench.training.launch import launch
from workbench.training.sweep_jobs import Job

_STOPS = {signal.SIGINT, signal.SIGTERM}
_POLL_SECONDS = 0.2


def run_job(job: Job) -> str | None:
    """Returns why the job failed, if it did."""
    if job.finished:  # a requeued job, or one that was submitted twice
        return None
    print(f"\n{job}: {'resuming' if job.run else 'starting'} {job.path}", flush=True)
    try:
        launch(job.to_launch, sweep=job.sweep)
    except WorkbenchError as error:
        print(f"error: {error}", file=sys.stderr)
        return str(error)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"
    return None


@dataclass(frozen=True)
class Worker:
    """Runs jobs in a process that a launcher has made."""

    code_folders: list[Path]
    threads: int | None
    stop_file: Path | None = None  # the command makes it when it is told to stop

    def __call__(self, job: Job) -> str | None:
        make_importable(self.code_folders)
        torch.set_num_threads(self.threads or min(torch.get_num_threads(), cores()))
        requeue_signal = _requeue_signal()
        if requeue_signal is not None:
            requeue = signal.signal(requeue_signal, _carry_on)
        received: set[int] = set()
        try:
            with self._stoppable(received, requeue_signal):
                return "it was not started" if self._told_to_stop() else run_job(job)
        except KeyboardInterrupt:
            if requeue_signal in received and callable(requeue):
                requeue(requeue_signal, None)  # submitit's handler, which ends the process
            return "it was interrupted"

    def _told_to_stop(self) -> bool:
        return self.stop_file is not None and self.stop_file.exists()

    @contextlib.contextmanager
    def _stoppable(self, received: set[int], requeue_signal: int | None) -> Iterator[None]:
        """Turns each way of asking a job to stop into one SIGTERM, at which it checkpoints.

        A run has signal handlers of its own, so only the wake-up socket shows what has arrived.
        """
        ours, theirs = socket.socketpair()
        theirs.setblocking(False)

        def watch() -> None:
            while True:
                if select.select([ours], [], [], _POLL_SECONDS)[0]:
                    if not (numbers := ours.recv(64)):
                        return
                    received.update(numbers)
                elif (requeue_signal in received or self._told_to_stop()) and not received & _STOPS:
                    os.kill(os.getpid(), signal.SIGTERM)

        watcher = threading.Thread(target=watch, daemon=True)
        before = signal.set_wakeup_fd(theirs.fileno())
        watcher.start()
        try:
            _handle_stops(signal.default_int_handler)
            yield
        finally:
            _handle_stops(_carry_on)  # joblib kills all its workers if an idle one dies
            signal.set_wakeup_fd(before)
            theirs.close()
            watcher.join()
            ours.close()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _requeue_signal() -> int | None:
    """What warns a job of submitit's that it is about to be pre-empted or to run out of time."""
    if "SUBMITIT_FOLDER" not in os.environ:
        return None
    import submitit

    return submitit.JobEnvironment._usr_sig()


def _handle_stops(handler: Any) -> None:
    for number in _STOPS:
        signal.signal(number, handler)


def _carry_on(number: int, frame: object) -> None:
    pass
