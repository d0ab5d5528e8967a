"""Runs a self-test in a child process, and remembers the outcome in the cache.

A kernel that hangs or leaves a sticky CUDA error then takes only the child with it.
"""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock

from workbench import _paths
from workbench._errors import say, warn
from workbench.native import cache, machine
from workbench.native.gpu import Gpu

CHILD = "workbench.backends.cuda.probation_child"
MARK = "workbench self-test: "  # starts the child's answer, among whatever else it prints
SECONDS = 300.0  # Triton compiles its kernels in this time too
_FORMAT = 1
_AFTER_A_HANG = 3600  # seconds for which later runs are spared the same wait
_GRACE = 10  # seconds
_RETRY = "`python -m workbench.doctor` tests it again."
_INLINE = "If no second process can use this GPU, set WORKBENCH_SELF_TEST=inline."


class Outcome(NamedTuple):
    failure: str | None
    until: float | None = None  # the time after which it is no answer; None if it always is


def is_inline() -> bool:
    """Whether the user wants self-tests in their own process, as in exclusive compute mode."""
    return os.environ.get("WORKBENCH_SELF_TEST") == "inline"


def failure(subject: str, build: str, gpu: Gpu, again: bool = False) -> str | None:
    """Why `subject` is not to be trusted on this kind of GPU, if it is not.

    An outcome that proves nothing, such as a full GPU, expires at once. It then serves only the
    ranks that were already waiting for it.
    """
    facts = subject, build, gpu.name, gpu.capability, machine.driver(), torch.__version__
    key = cache.key(facts, Path(__file__).parent.glob("*.py"))
    file, asked = _paths.cache() / "self-tests" / f"{subject}-{key}.json", time.time()
    if not again and (known := _read(file, asked)):
        return known.failure
    with _alone(file):
        if not again and (known := _read(file, asked)):
            return known.failure
        say(f"self-testing {subject} on {gpu.name} (once)")
        outcome = _run_child(subject, gpu)
        _write(file, outcome)
    return outcome.failure


@contextlib.contextmanager
def _alone(file: Path) -> Iterator[None]:
    """A lock that cannot be had only means that the test runs twice."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):  # a Timeout is an OSError
            file.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(file.with_suffix(".lock"), timeout=SECONDS + 3 * _GRACE))
        yield


def _read(file: Path, asked: float) -> Outcome | None:
    def valid(stored: Any) -> Outcome | None:
        failure, until = stored["failure"], stored["until"]
        holds = isinstance(failure, str | None) and (until is None or until > asked)
        return Outcome(failure, until) if holds else None

    return cache.read_record(file, _FORMAT, valid)


def _write(file: Path, outcome: Outcome) -> None:
    try:
        cache.write_record(file, _FORMAT, failure=outcome.failure, until=outcome.until)
    except OSError as error:
        warn(
            f"self-tests cannot be remembered in {file.parent} ({error.strerror}), so each run "
            "repeats them. Set WORKBENCH_CACHE to a folder that can be written."
        )


def _run_child(subject: str, gpu: Gpu) -> Outcome:
    arguments = subject, gpu.index, gpu.name, math.ceil(SECONDS + _GRACE)
    try:
        child = subprocess.Popen(
            [sys.executable or "python3", "-P", "-m", CHILD, *map(str, arguments)],
            env={**os.environ, "PYTHONPATH": _import_path()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its compilers can be stopped with it
        )
    except OSError as error:
        return Outcome(f"its self-test could not be started ({error}). {_INLINE}", time.time())
    try:
        printed = child.communicate(timeout=SECONDS)[0]
    except subprocess.TimeoutExpired:
        reason = f"its self-test did not end within {SECONDS:.0f} s. {_RETRY}"
        return Outcome(reason, time.time() + _AFTER_A_HANG)
    finally:
        _stop(child)
    return _understood(printed.decode(errors="replace"), child.returncode)


def _stop(child: subprocess.Popen[bytes]) -> None:
    """A process that is stuck inside the driver may never die, so the wait is bounded."""
    if child.returncode is None:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(child.pid, signal.SIGKILL)
            child.communicate(timeout=_GRACE)


def _import_path() -> str:
    """Ours, which a notebook may have added to. The working directory may have changed since."""
    folders = [str(Path(folder).resolve()) for folder in sys.path if folder]
    home = str(Path(__file__).resolve().parents[3])
    return os.pathsep.join(folders if home in folders else [home, *folders])


def _understood(printed: str, status: int) -> Outcome:
    answer = None
    if MARK in printed:
        with contextlib.suppress(ValueError):
            answer = json.loads(printed.rpartition(MARK)[2].partition("\n")[0])
    match answer:
        case {"wrong": str(reason)}:
            return Outcome(f"{reason} {_RETRY}")
        case {"trouble": str(reason)}:
            return Outcome(f"its self-test could not finish ({reason}). {_INLINE}", time.time())
        case {"passed": True} if status == 0:
            return Outcome(None)
    how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    last = [line[-300:] for line in printed.strip().splitlines()[-1:]]
    return Outcome(": ".join([f"its self-test {how} and gave no verdict", *last]), time.time())
