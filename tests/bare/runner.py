"""Runs each step as a process of its own, since a kernel that faults takes its context with it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

_POLL_SECONDS = 0.1


@dataclass
class Step:
    """A command that passes by its exit status. A subclass also reads what it writes on the way."""

    name: str
    command: list = field(default_factory=list)
    part: str | None = None
    environment: dict = field(default_factory=dict)
    builds: bool = False  # while it runs, others may be waiting for it in silence
    cannot: str | None = None  # why it cannot start

    def prepare(self, scratch):
        """More arguments for the command."""
        return []

    def read(self, report):
        """Reports what is new, and returns whether anything was."""
        return False

    def shortfall(self, report):
        """What it should have done and has not, once the process is over."""
        return None


@dataclass
class Pytest(Step):
    """Passes only if each of `tests` has passed."""

    tests: list = field(default_factory=list)
    wrapper: list = field(default_factory=list)

    def __post_init__(self):
        files = dict.fromkeys(test.partition("::")[0] for test in self.tests)
        options = "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"
        stack = "-o", "faulthandler_timeout=150"  # which shows where a test hangs
        pytest = sys.executable, "-m", "pytest", "-p", "tests.bare.outcomes", *options, *stack
        self.command = [*self.wrapper, *pytest, *(self.command or ["-m", "", *files])]
        self.statuses, self._lines = {}, 0

    def prepare(self, scratch):
        self._outcomes, listed = scratch / "outcomes.jsonl", scratch / "listed.json"
        self._outcomes.touch()
        listed.write_text(json.dumps(self.tests))
        return [f"--outcomes={self._outcomes}", *[f"--listed={listed}"] * bool(self.tests)]

    def read(self, report):
        lines = self._outcomes.read_text().split("\n")[self._lines : -1]
        self._lines += len(lines)
        for row in map(json.loads, lines):
            self.statuses[row["test"]] = row["status"]
            if row["status"] not in ("collected", "running"):
                report.test(self.name, **row)
        return bool(lines)

    def shortfall(self, report):
        statuses = dict.fromkeys(self.tests, "not run") | self.statuses
        if unfinished := [test for test, status in statuses.items() if status == "running"]:
            return f"it ended in {unfinished[0]}"
        if bad := [test for test, own in statuses.items() if own not in ("passed", "collected")]:
            return f"{len(bad)} of {len(statuses)} did not pass; {statuses[bad[0]]}: {bad[0]}"
        return None if statuses else "no test was selected"


@dataclass
class Benchmark(Step):
    """The command takes `--json FILE`."""

    def prepare(self, scratch):
        self._file, self._rows, self._unmeasured = scratch / "speed.json", 0, 0
        return ["--json", self._file]

    def read(self, report):
        if not self._file.exists():
            return False
        results = json.loads(self._file.read_text())
        rows, unmeasured = results["speed"], results.get("unmeasured", [])
        for row in rows[self._rows :]:
            report.figure(results["environment"]["backend"], row)
        for row in unmeasured[self._unmeasured :]:
            report.unmeasured(row)
        before, self._rows, self._unmeasured = self._rows, len(rows), len(unmeasured)
        return self._rows > before

    def shortfall(self, report):
        return None if self._rows else "nothing was timed"


class Runner:
    """`run` may be called from several threads. A step that is silent for `patience` seconds is
    taken to hang, and is ended so that the rest can run."""

    def __init__(self, report, folder, environment, seconds, patience=180):
        self.report, self._folder, self._environment = report, folder, environment
        self._deadline, self._patience = time.monotonic() + seconds, patience
        self._last_build, self._stopped = 0, threading.Event()

    def stop(self):
        self._stopped.set()

    def expect(self, steps):
        for step in steps:
            self.report.expect(step.name, step.part)
        return steps

    def run(self, step, needs=None):
        """Whether it passed. `needs` is a step that must have."""
        if step.name not in self.report.steps:
            self.expect([step])
        if step.cannot:
            self.report.step(step.name, "skipped", step.cannot)
        elif reason := self._why_stop():
            self.report.step(step.name, "not run", reason)
        elif needs and self.report.steps[needs.name]["status"] != "passed":
            self.report.step(step.name, "not run", f"it needs '{needs.name}'")
        else:
            with tempfile.TemporaryDirectory() as scratch:
                self._run(step, Path(scratch))
        return self.report.steps[step.name]["status"] == "passed"

    def _why_stop(self):
        if self._stopped.is_set():
            return "the check was stopped"
        return "the time ran out" if time.monotonic() > self._deadline else None

    def _run(self, step, scratch):
        began, log = time.monotonic(), scratch / "output"
        self.report.step(step.name, "running")
        with log.open("wb") as output:
            process = subprocess.Popen(
                list(map(str, [*step.command, *step.prepare(scratch)])),
                cwd=self._folder,
                env={**self._environment, **step.environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,  # not a session, which would outlive a killed check's job
            )
        try:
            cut = self._watch(step, process, log)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        step.read(self.report)
        text = log.read_text(errors="replace")
        self.report.say(f"the output of {step.name}:\n{text}", shown=False)
        ended = f"exit status {process.returncode}" if process.returncode and not cut else None
        reason = "; ".join(filter(None, [cut, step.shortfall(self.report), ended]))
        status = "timeout" if cut else "failed" if reason else "passed"
        seconds = round(time.monotonic() - began, 1)
        self.report.step(step.name, status, reason, text, seconds=seconds)

    def _watch(self, step, process, log):
        """Why the process must be cut off, or None once it has ended."""
        heard, size = time.monotonic(), 0
        while process.poll() is None:
            time.sleep(_POLL_SECONDS)
            before, size, now = size, log.stat().st_size, time.monotonic()
            if step.read(self.report) or size > before:
                heard = now
            if step.builds:
                self._last_build = now
            if reason := self._why_stop():
                return reason
            if now - max(heard, self._last_build) > self._patience:
                return f"it was silent for {self._patience} s"
        return None
