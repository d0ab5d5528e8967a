"""What the check and its rehearsal share: their options, their first steps, and how they end."""

import argparse
import contextlib
import json
import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.bare import wheels
from tests.bare.report import Report
from tests.bare.runner import Runner, Step
from tests.processes import CHECKOUT
from workbench import _paths

_REPORT = "gpu-report.json"
_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def parser_for(command, description, seconds):
    parser = argparse.ArgumentParser(f"make {command} ARGS=...", description=description)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--out", type=Path, default=Path(), metavar="FOLDER", help="of the report")
    where.add_argument("--report", type=Path, metavar="FILE", help=f"default: {_REPORT}")
    parser.add_argument("--arch", help="build for this one, and not for the GPU at hand")
    parser.add_argument("--seconds", type=float, default=seconds, help="default: %(default)s")
    return parser


def probe(name, *words, **options):
    return Step(name, [sys.executable, "-m", "tests.bare.probes", *filter(None, words)], **options)


def conduct(options, plan):
    """Calls plan(runner, pool) once the wheels are in place, and returns the exit status."""
    report = Report((options.report or options.out / _REPORT).absolute())
    site = wheels.site_for(wheels.FOLDER, _paths.cache())
    path = os.pathsep.join(filter(None, [str(CHECKOUT), str(site), os.getenv("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    environment |= {"HF_HUB_OFFLINE": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # of whatever else the machine has
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each step might compile torch again
    environment.setdefault("OMP_NUM_THREADS", "2")
    runner = Runner(report, CHECKOUT, environment, options.seconds)
    install = Step("the wheels", [sys.executable, "-m", "tests.bare.wheels", wheels.FOLDER, site])
    with guarded(runner) as pool:
        if runner.run(install):
            plan(runner, pool)
    return 0 if report.close() else 1


@contextlib.contextmanager
def guarded(runner):
    """A pool for steps. A signal or an error of our own ends them all, and leaves a report."""
    handlers = {number: signal.signal(number, lambda *_: runner.stop()) for number in _SIGNALS}
    # A step takes two threads. The build has a process for each file, beside them.
    with ThreadPoolExecutor(max(2, min(8, len(os.sched_getaffinity(0)) // 2))) as pool:
        try:
            yield pool
        except Exception as error:
            runner.stop()
            runner.report.expect("the check itself", None)
            runner.report.step("the check itself", "failed", repr(error))
            raise
    for number, handler in handlers.items():
        signal.signal(number, handler)


def describe_machine(runner):
    with tempfile.TemporaryDirectory() as scratch:
        if runner.run(probe("the machine", "machine", path := Path(scratch, "machine.json"))):
            runner.report.set("environment", found := json.loads(path.read_text()))
            runner.report.say("GPU: {gpu}; {cores} cores, {versions}".format(**found))
