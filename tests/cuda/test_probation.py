"""Self-tests in real child processes, and what is remembered of them."""

import json
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import workbench as wb
from tests.cuda import host
from workbench import backends, doctor
from workbench.backends import triton
from workbench.backends.cuda import choice, loading, probation
from workbench.backends.triton import step
from workbench.native import gpu, machine

CPU, GPU = torch.device("cpu"), host.HostGpu("sm_100")
PASSES = f"""print('{probation.MARK}{{"passed": true}}', flush=True)"""


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))


def children():
    return Path("children").read_text().split() if Path("children").exists() else []


@pytest.fixture
def script(monkeypatch, tmp_path):
    """Has the child run these lines instead, which spares it the import of torch.

    It can find them only through our `sys.path`, as it must a package that a notebook has added.
    """
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(probation, "CHILD", "scripted")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    start = "import os, time\nprint(os.getpid(), file=open('children', 'a'), flush=True)\n"
    return lambda lines: (tmp_path / "scripted.py").write_text(start + lines)


@pytest.fixture
def new_run(pretend, monkeypatch):
    """Sparsifies a layer as a new process would, with the real child in such trouble."""

    def start(trouble, backend="auto"):
        pretend("sm_100")
        monkeypatch.delenv("WORKBENCH_SELF_TEST")
        monkeypatch.setattr(choice, "BACKENDS", {"cusparselt": choice.BACKENDS["cusparselt"]})
        monkeypatch.setattr(probation, "CHILD", "tests.cuda.troubled_child")
        monkeypatch.setenv("TROUBLE", trouble)
        monkeypatch.setattr(torch, "_cslt_sparse_mm", None)  # nothing may be launched from here
        layer = nn.Linear(8, 8)
        record = wb.sparsify(layer, backend=backend).report()["weight"]
        assert wb.check_mask(layer.weight, "2:4")
        return record.backend

    return start


def test_a_pass_serves_later_runs(new_run):
    assert new_run("chatter") == new_run("crash") == "cusparselt"
    assert len(children()) == 1


@pytest.mark.cuda
def test_a_wrong_result_is_remembered_until_the_doctor_asks_again(new_run, monkeypatch):
    with pytest.warns(wb.WorkbenchWarning, match=r"failed its self-test .*forward.*doctor") as said:
        assert new_run("wrong") == "masked"
    with pytest.raises(wb.BackendError, match="'cusparselt' cannot run here: it failed"):
        new_run("none", "cusparselt")
    assert len(said) == len(children()) == 1
    choice.for_device(CPU).load("cusparselt", again=True)
    assert new_run("wrong") == "cusparselt" and len(children()) == 2


@pytest.mark.cuda
def test_a_crash_or_a_full_gpu_costs_one_run_a_warning(new_run):
    for trouble, reason in (("crash", "killed by signal 9"), ("full", "finish .*out of memory")):
        with pytest.warns(wb.WorkbenchWarning, match=reason):
            assert new_run(trouble) == "masked"
    assert len(children()) == 2


@pytest.mark.cuda
def test_the_shipped_child_answers_when_it_finds_no_gpu():
    assert "could not finish (" in probation.failure("cusparselt", "", GPU)


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("print('Segmentation fault')", "status 0 and gave no verdict: Segmentation fault"),
        (f"print('{probation.MARK}{{')", "no verdict"),
        (f"print('{probation.MARK}[true]')", "no verdict"),
        ("""print('{"passed": true}')""", "no verdict"),
        (f"{PASSES}; os._exit(3)", "status 3"),
    ],
)
def test_junk_is_no_pass_and_is_not_held_against_the_next_run(script, lines, reason):
    script(lines)
    assert reason in probation.failure("any", "", GPU)
    script(PASSES)
    assert probation.failure("any", "", GPU) is None


def test_a_child_that_cannot_start(monkeypatch):
    monkeypatch.setattr(sys, "executable", "./gone")
    assert "could not be started" in probation.failure("any", "", GPU)


def test_a_hang_is_cut_off_and_tried_again_after_a_while(script, monkeypatch):
    script("os.fork(); time.sleep(60)")  # the second process holds the pipe, as a compiler would
    began = time.time()
    with monkeypatch.context() as patch:
        patch.setattr(probation, "SECONDS", 1)
        assert "did not end within 1 s" in probation.failure("any", "", GPU)
    assert time.time() - began < 8
    with pytest.raises(ProcessLookupError):
        os.kill(int(children()[0]), 0)
    script(PASSES)
    assert "did not end" in probation.failure("any", "", GPU)
    monkeypatch.setattr(time, "time", lambda: began + 4000)
    assert probation.failure("any", "", GPU) is None


@pytest.mark.parametrize("lines", [PASSES, "os._exit(1)"], ids=["passes", "crashes"])
def test_ranks_that_start_at_once_share_one_child(script, lines):
    script(f"time.sleep(0.5); {lines}")
    with ThreadPoolExecutor(4) as ranks:  # each locks a descriptor of its own, as a process would
        outcomes = set(ranks.map(lambda _: probation.failure("any", "", GPU), range(4)))
    assert len(outcomes) == len(children()) == 1 and (None in outcomes) == (lines == PASSES)


def test_once_for_each_build_driver_and_kind_of_gpu(script, monkeypatch):
    script(PASSES)
    twin = host.HostGpu("sm_100")
    twin.index += 1
    for build, own, count in (
        ("a", GPU, 1),
        ("a", twin, 1),
        ("b", GPU, 2),
        ("a", host.HostGpu("sm_80"), 3),
    ):
        assert (probation.failure("any", build, own), len(children())) == (None, count)
    monkeypatch.setattr(machine, "driver", lambda: "newer")
    assert (probation.failure("any", "a", GPU), len(children())) == (None, 4)


@pytest.mark.parametrize("content", ["{", "[]", '{"format": 2, "failure": null, "until": null}'])
def test_a_record_that_cannot_be_read_is_made_again(script, content):
    script(PASSES)
    probation.failure("any", "", GPU)
    (file,) = Path("cache/self-tests").glob("*.json")
    file.write_text(content)
    assert (probation.failure("any", "", GPU), len(children())) == (None, 2)
    assert json.loads(file.read_text())["format"] == 1


def test_a_cache_that_cannot_be_written(script):
    script(PASSES)
    Path("cache").touch()
    with pytest.warns(wb.WorkbenchWarning, match="cannot be remembered.*WORKBENCH_CACHE"):
        assert probation.failure("any", "", GPU) is None


def test_the_doctor_tests_everything_afresh(script, pretend, monkeypatch, capsys):
    own = pretend("sm_100")
    monkeypatch.delenv("WORKBENCH_SELF_TEST")
    script(f"""print('{probation.MARK}{{"wrong": "it erred."}}')""")
    assert "it erred" in choice.for_device(CPU).load("triton")
    script(PASSES)
    monkeypatch.setattr(doctor, "_loader", lambda index: loading.Loader(own))
    monkeypatch.setattr(doctor, "_cpu", lambda: ("cpu", "any", "yes", ""))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    doctor._doctor([])
    serves = dict(re.findall(r"^(\w+) +cpu +(yes|no) ", capsys.readouterr().out, re.MULTILINE))
    assert serves == {
        **dict.fromkeys(("hooks", "cusparselt", "triton"), "yes"),
        "cutlass": "no",
    }


def test_the_self_test_has_more_tiles_than_two_for_each_multiprocessor(pretend, monkeypatch):
    """The stand-in goes wrong from the 25th tile of the widest shape on."""
    own, real = pretend("sm_100"), torch._cslt_sparse_mm

    def faulty(*arguments, **options):
        y = real(*arguments, **options)
        return y + (-(-len(y) // 256) * -(-y.shape[1] // 256) > 24)

    monkeypatch.setattr(torch, "_cslt_sparse_mm", faulty)
    monkeypatch.setattr(machine, "processors", lambda device: 12)
    assert "many tiles" in loading.Loader(own).load("cusparselt")


@pytest.mark.filterwarnings("ignore:not using back end")
@pytest.mark.parametrize("capability", [(10, 0), (7, 0)])
def test_every_gpu_with_triton_gets_the_fused_hooks(pretend, monkeypatch, capability):
    tested = []
    monkeypatch.setattr(step, "self_test", tested.append)
    pretend("sm_100", fused=True).capability = capability
    for rule in ("2:4", "block:64x64", None):
        backend = backends.resolve("auto", CPU, rule)
        assert backend.fused and (backend.name == "masked") == (not rule or capability < (8, 0))
    assert tested == [CPU] and backends.resolve("masked", CPU) is backends.MASKED


def test_so_does_an_amd_gpu(pretend, monkeypatch):
    own = pretend("sm_100", fused=True)
    monkeypatch.setattr(step, "self_test", lambda device: None)
    monkeypatch.setattr(gpu, "DEVICE_TYPE", "cuda")
    monkeypatch.setattr(gpu, "Gpu", lambda index: own)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(backends, "_load_amd", backends._load_amd.__wrapped__)
    backend = backends.resolve("auto", torch.device("cuda", 0))
    assert backend.fused and backend.name == "masked"


@pytest.mark.parametrize("reason", ["Triton is not installed", "a wrong mask"])
def test_hooks_that_cannot_be_fused_cost_one_warning(pretend, monkeypatch, reason):
    def fail(device):
        raise wb.BackendError("a wrong mask")

    pretend("sm_100", fused=True)
    monkeypatch.setattr(step, "self_test", fail)
    monkeypatch.setattr(triton, "why_none", lambda: reason if "Triton" in reason else None)
    with pytest.warns(wb.WorkbenchWarning, match=f"plain torch.*{reason}") as said:
        assert not backends.resolve("cusparselt", CPU).fused
        assert backends.resolve("auto", CPU, None) is backends.MASKED
    assert len(said) == 1
