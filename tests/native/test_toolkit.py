import re
import tomllib
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.processes import CHECKOUT, TINY, python
from workbench.native import toolkit


def program(path):
    path.parent.mkdir(parents=True)
    path.touch(mode=0o755)
    return path


def test_nvcc_is_looked_for_in_order(monkeypatch, tmp_path):
    for name in ("CUDACXX", "CUDA_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("sys.path", [])
    monkeypatch.setenv("PATH", str(program(tmp_path / "path/nvcc").parent))
    assert toolkit.find_nvcc() == tmp_path / "path/nvcc"
    monkeypatch.setenv("CUDA_HOME", str(program(tmp_path / "home/bin/nvcc").parents[1]))
    assert toolkit.find_nvcc() == tmp_path / "home/bin/nvcc"
    monkeypatch.setattr(
        "sys.path", [str(program(tmp_path / "pip/nvidia/cu13/bin/nvcc").parents[3])]
    )
    assert toolkit.find_nvcc().is_relative_to(tmp_path / "pip")
    monkeypatch.setenv("CUDACXX", str(tmp_path / "path/nvcc"))
    assert toolkit.find_nvcc() == tmp_path / "path/nvcc"
    monkeypatch.setenv("CUDACXX", "gone")
    with pytest.raises(wb.BackendError, match="CUDACXX=gone was not found"):
        toolkit.find_nvcc()


def test_only_the_pinned_cutlass_is_accepted(monkeypatch, tmp_path):
    monkeypatch.setenv("CUTLASS_PATH", str(tmp_path))
    with pytest.raises(wb.BackendError, match="has no include/cutlass/version.h"):
        toolkit.find_cutlass()
    header = program(tmp_path / "include/cutlass/version.h")
    header.write_text("#define CUTLASS_MAJOR 3\n#define CUTLASS_MINOR 9\n#define CUTLASS_PATCH 2\n")
    with pytest.raises(
        wb.BackendError, match="CUTLASS 3.9.2, and the kernels need 4.2.0.*cuda extra"
    ):
        toolkit.find_cutlass()


def test_every_pin_of_cutlass_agrees():
    pin = f"nvidia-cutlass=={toolkit.CUTLASS_VERSION}.0"
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    assert pin in project["optional-dependencies"]["cuda"]
    assert pin in (CHECKOUT / "tests/cuda/requirements.txt").read_text().split()


def test_the_doctor_says_what_serves_and_why_the_rest_does_not():
    shown = python("-m", "workbench.doctor", CUDACXX="gone").stdout
    for line in (
        r"masked +any +yes",
        r"cpu +cpu +yes +\w+( with bf16)?; passed",
        r"cutlass +cuda +no +torch .*CUDA",
        r"cusparselt +cuda +no +torch .*CUDA",
        "nvcc .*CUDACXX=gone",
    ):
        assert re.search(line, shown)


@pytest.mark.parametrize(
    ("arch", "status", "message"),
    [("sm_90", 2, "Did you mean 'sm_90a'"), ("sm_80", 1, "CUDACXX=gone")],
)
def test_a_build_that_cannot_start(arch, status, message):
    said = python("-m", "workbench.doctor", "--build", arch, status=status, CUDACXX="gone")
    assert message in said.stderr and "Traceback" not in said.stderr


def test_a_back_end_with_no_gpu_is_refused_before_training():
    with pytest.raises(wb.BackendError, match="needs CUDA"):
        wb.train(*TINY, "backend=cutlass")
    assert not Path("runs").exists()


def test_autocast_on_a_cpu():
    exact, reduced = (
        wb.train(*TINY, f"trainer.precision={p}").history[-1] for p in ("fp32", "bf16")
    )
    assert exact["train/loss"] != reduced["train/loss"]
    torch.testing.assert_close(exact["train/loss"], reduced["train/loss"], rtol=0.01, atol=0)
