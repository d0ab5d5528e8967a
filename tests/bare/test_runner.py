"""The logic of `make gpu-check`, on real processes that need no GPU."""

import json
import os
import signal
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests import processes
from tests.bare import parts, wheels
from tests.bare.report import Report
from tests.bare.runner import Benchmark, Pytest, Runner, Step
from tests.cuda import gpu_check
from tests.processes import CHECKOUT

ENVIRONMENT = {"PYTHONPATH": str(CHECKOUT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
SAMPLES = """
import os, time, pytest
def test_good(): pass
def test_wrong(): assert 1 + 1 == 3, "the sum is off"
def test_skipped(): pytest.skip("no Hydra")
@pytest.mark.xfail
def test_excused(): assert False
def test_faults(): os._exit(0)
def test_hangs():
    open("pid", "w").write(str(os.getpid()))
    time.sleep(100)
def test_later(): pass
"""


@pytest.fixture
def runner(tmp_path):
    Path("test_samples.py").write_text(SAMPLES)
    return Runner(Report(tmp_path / "out/report.json"), tmp_path, os.environ | ENVIRONMENT, 100)


def samples(*names):
    return Pytest("samples", part="some", tests=[f"test_samples.py::test_{own}" for own in names])


def script(text):
    return [sys.executable, "-c", text]


def saved():
    return json.loads(Path("out/report.json").read_text())


def test_only_the_listed_tests_run_and_pass(runner):
    assert runner.run(samples("good", "later")) and runner.report.close()
    assert saved()["passed"] and saved()["steps"]["samples"]["tests"] == 2
    assert sorted(path.name for path in Path("out").iterdir()) == ["report.json", "report.log"]


def test_nothing_but_a_pass_counts_though_pytest_is_content(runner, capsys):
    assert not runner.run(samples("good", "skipped", "excused", "missing"))
    assert "no Hydra" in capsys.readouterr().out
    assert saved()["steps"]["samples"]["reason"].startswith("3 of 4 did not pass")
    assert not runner.report.close() and "--only some" in capsys.readouterr().out


def test_a_process_that_dies_names_its_test_and_keeps_the_earlier_ones(runner):
    assert not runner.run(samples("good", "faults", "later"))
    step = saved()["steps"]["samples"]
    assert step["reason"] == "it ended in test_samples.py::test_faults"
    assert step["outcomes"] == {"test_samples.py::test_good": "passed"}


def test_an_empty_selection_and_a_module_that_skips_itself_do_not_pass(runner):
    Path("test_shy.py").write_text("import pytest\npytest.importorskip('absent')")
    assert not runner.run(parts.collection("none", "gpu", ["test_samples.py"], {}))
    assert not runner.run(
        shy := parts.collection("shy", "", ["test_samples.py", "test_shy.py"], {})
    )
    assert len(parts.collected(shy)) == 7 and "test_shy.py" in saved()["steps"]["shy"]["reason"]
    assert not runner.run(*parts.steps_of_tests("general", []))


def test_a_failed_step_shows_its_output_and_holds_back_what_needs_it(runner, capsys):
    assert not runner.run(build := Step("build", script("exit('ptxas is displeased')")))
    assert not runner.run(Step("later", script("open('ran', 'w')")), needs=build)
    assert "ptxas is displeased" in capsys.readouterr().out and not Path("ran").exists()


def test_silence_ends_a_step_unless_a_build_is_running(runner):
    runner._patience = 0.5
    with ThreadPoolExecutor() as pool:
        build = pool.submit(runner.run, Step("build", ["sleep", 1.2], builds=True))
        assert runner.run(Step("waits", ["sleep", 1.2])) and build.result()
    assert not runner.run(Step("hangs", ["sleep", 100]))
    assert saved()["steps"]["hangs"]["status"] == "timeout"


def test_a_benchmark_that_is_cut_off_keeps_its_rows(runner, capsys):
    rows = [{"work": "product", "shape": "8x8", "speedup": 1.2, "h100_target": 1.35}]
    Path("rows").write_text(json.dumps({"environment": {"backend": "cutlass"}, "speed": rows}))
    runner._deadline = time.monotonic() + 1
    slow = ["sh", "-c", 'mv rows "$2"; sleep 100', "sh"]
    assert not runner.run(Benchmark("speed", slow)) and not runner.run(Step("later", ["true"]))
    assert "product  8x8  1.20x  H100 target 1.35x, MISSED" in capsys.readouterr().out
    assert saved()["speed"] == {"cutlass": rows} and not saved()["targets"][0]["met"]
    assert [own["status"] for own in saved()["steps"].values()] == ["timeout", "not run"]


def test_a_stopped_check_has_its_rows_and_leaves_no_process(runner):
    check = """
import os, pathlib
from tests.bare import report, runner, session
own = runner.Runner(report.Report(pathlib.Path("out/report.json")), ".", os.environ, 100)
with session.guarded(own):
    tests = ["test_samples.py::test_wrong", "test_samples.py::test_hangs"]
    own.run(runner.Pytest("samples", tests=tests))
exit(0 if own.report.close() else 1)
"""
    process = processes.start(*script(check), **ENVIRONMENT)
    assert any("the sum is off" in line for line in process.stdout)
    # This is all that SIGKILL would leave.
    assert saved()["steps"]["samples"]["failures"] and not saved()["passed"]
    while not (Path("pid").exists() and Path("pid").read_text()):
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    processes.finish(process, status=1)
    assert "test_hangs" in saved()["steps"]["samples"]["reason"]
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)


TESTS = [
    *(f"tests/cuda/test_parity.py::test_any_layout[cutlass-{n}]" for n in range(41)),
    "tests/cuda/test_parity.py::test_compiled[cusparselt]",
    "tests/new/test_kernels.py::test_of_cutlass_in_name_only[triton]",
]


def planned(runner, monkeypatch, chosen):
    """The steps in the order in which they start."""
    started = []
    monkeypatch.setattr(runner, "_run", lambda step, scratch: passes(step))
    monkeypatch.setattr(parts, "collected", lambda step: TESTS)
    monkeypatch.setattr(parts.toolkit, "find_tool", lambda *_, **__: "compute-sanitizer")
    monkeypatch.setattr(gpu_check.session, "describe_machine", lambda runner: None)

    def passes(step):
        started.append(step)
        runner.report.step(step.name, "passed")

    with ThreadPoolExecutor(2) as pool:
        gpu_check.check(runner, pool, chosen, None)
    assert runner.report.close()
    return started


def is_of_tests(step):
    return isinstance(step, Pytest) and step.part in parts.OF_TESTS


def test_each_test_is_in_one_part_and_timing_comes_last(runner, monkeypatch):
    steps = planned(runner, monkeypatch, list(parts.PARTS))
    run = [test for step in steps if is_of_tests(step) for test in step.tests]
    assert sorted(run) == sorted(TESTS)
    assert {step.part for step in steps} == {None, *parts.PARTS}
    timed = [isinstance(step, Benchmark) for step in steps]
    assert timed == sorted(timed)


def test_one_part_alone(runner, monkeypatch):
    steps = planned(runner, monkeypatch, ["general"])
    assert [step.tests for step in steps if is_of_tests(step)] == [TESTS[-1:]]
    assert not any("cutlass" in step.name or isinstance(step, Benchmark) for step in steps)


def test_wheels_install_once_and_privately(tmp_path):
    Path("wheels").mkdir()
    with zipfile.ZipFile("wheels/tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "")
        facts = "Metadata-Version: 2.1\nName: tiny\nVersion: 1\nRequires-Dist: absent"
        wheel.writestr("tiny-1.dist-info/METADATA", facts)
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    Path("wheels/numpy-1-cp27-cp27m-win32.whl").touch()  # which the machine has
    for _ in range(2):
        wheels.install(Path("wheels"), wheels.site_for(Path("wheels"), tmp_path / "cache"))
    assert len(list(Path("cache").glob("*/tiny.py"))) == 1


@pytest.mark.parametrize(("own", "tree"), [(60e6, 0), (50e6, 18e6)])
def test_wheels_that_are_too_large_are_refused(own, tree):
    for name, size in (("wheel", own), ("tree", tree)):
        Path(name).touch()
        os.truncate(name, int(size))
    with pytest.raises(SystemExit, match="must stay under 60 MB"):
        wheels.require_small([Path("wheel")], [Path("tree")])


@pytest.mark.cuda  # for its time
def test_no_gpu_test_lies_outside_the_files_that_are_searched(runner):
    runner._folder = CHECKOUT
    whole = parts.collection("all", "gpu", ["tests"], parts.ON_GPU)
    assert runner.run(whole)
    files = {test.partition("::")[0] for test in parts.collected(whole)}
    assert "tests/cuda/test_trainer.py" in files and files <= set(parts.gpu_test_files())
