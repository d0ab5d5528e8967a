"""A run in a process of its own, so that the notebook stays free, and can stop it."""

import contextlib
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from workbench._errors import InputError
from workbench.tracking.directory import fresh_paths
from workbench.tracking.lock import locked
from workbench.tracking.run import Run
from workbench.training.config.yaml_values import quoted

# A kernel ignores SIGINT while it is idle, and its child would inherit that.
_START = (
    "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    "runpy.run_module('workbench.run', run_name='__main__', alter_sys=True)"
)


def stopped_at(path: Path) -> float | None:
    """When a run was last written, if it is readable, unfinished and no longer going."""
    try:
        status = Run(path).status
        # One that was killed still says `running`, but no process holds its lock.
        with locked(path) if status == "running" else contextlib.nullcontext():
            return None if status == "finished" else (path / "summary.json").stat().st_mtime
    except InputError:
        return None


class BackgroundRun:
    """It shares the kernel's process group, so interrupting the kernel interrupts it too."""

    def __init__(self, words: Sequence[str], name: str, out: str | None) -> None:
        free = next(path for path in fresh_paths(name) if not path.exists())
        self.path = Path(out or free).expanduser().absolute()
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        words = [*words, f"out={quoted(out or free)}", "trainer.progress=false"]
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._output,
        )

    def ends_within(self, seconds: float | None) -> bool:
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return False
        return True

    def stop(self) -> None:
        self._process.terminate()

    def outcome(self) -> tuple[str, bool]:
        """Once it has ended: what to tell the user, and whether that is bad news."""
        with self._output:
            self._output.seek(0)
            lines = self._output.read().strip().splitlines()
        status, stops = self._process.returncode, (signal.SIGINT, signal.SIGTERM)
        if status == 0:
            metrics = Run(self.path).summary["metrics"].items()
            results = [f"{k} {v:.4g}" for k, v in metrics if k.startswith(("eval/", "test/"))]
            warnings = [line for line in lines if line.startswith("warning:")]
            return " ".join([f"Finished: {', '.join(results)}.", *warnings]), False
        if -status in stops or status - 128 in stops:
            return "Stopped.", False
        return lines[-1] if lines else f"The run's process ended with status {status}.", True
