"""That the harness can fail, and says where."""

import copy
import math
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import mlp
from tests.processes import python, run
from workbench import backends, parity
from workbench.backends.cpu_layer_kernels import CpuLayerKernels
from workbench.native import parity_build
from workbench.parity_checks import command, program
from workbench.parity_checks.cases import CASES
from workbench.parity_checks.compare import Tolerance, compare, rounding
from workbench.sparsity.selection import registry

CONV2D = [case for case in CASES if case.name in ("Conv2d: zeros", "Conv2d: reflect")]


class Wrong(CpuLayerKernels):
    """A back end with one element of one product off by `error` of the largest."""

    def __init__(self, part, error=0.001, when=lambda *arguments: True):
        super().__init__(backends.load_cpu().kernels)
        right = getattr(self, part)

        def wrong(*arguments):
            result = right(*arguments)
            if when(*arguments):
                flat = result.view(-1)
                flat[flat.abs().argmax()] *= 1 + error
            return result

        setattr(self, part, wrong)


@pytest.fixture
def install(monkeypatch):
    return lambda layer_kernels: monkeypatch.setattr(
        backends.load_cpu(), "layer_kernels", layer_kernels
    )


@pytest.mark.parametrize(
    ("wrong", "tensor"),
    [
        (("forward",), "output under no_grad"),
        (("back",), r"the gradient of input\[0\]"),
        (("weight_gradient", 0.001, lambda *a: a[-1] is not None), "the gradient of weight"),
        (("weight_gradient", 0.001, lambda *a: a[-1] is None), "the whole gradient of weight"),
        (("forward", math.nan), "output under no_grad"),
    ],
)
def test_a_wrong_back_end_is_caught_and_the_element_named(install, wrong, tensor):
    layer, x = nn.Conv2d(4, 4, 3), torch.randn(2, 4, 5, 5)
    assert parity.check(layer, x)
    install(Wrong(*wrong))
    with pytest.raises(parity.ParityError, match=f"cpu on cpu, float32: {tensor} differs") as error:
        parity.check(layer, x)
    found = re.search(r"at \((\d, ){3}\d\): (\S+) here, and (\S+) on stock torch", str(error.value))
    ratio = float(found[2]) / float(found[3])
    assert ratio == pytest.approx(1.001, abs=1e-5) or math.isnan(ratio)
    assert "worst of 1 in" in str(error.value)


def test_a_back_end_that_keeps_a_stale_weight_is_caught_after_the_steps(install):
    class Stale(CpuLayerKernels):
        def pack(self, p, weight, back, brief=False):
            return vars(self).setdefault(f"packed {back}", super().pack(p, weight, back))

    install(Stale(backends.load_cpu().kernels))
    with pytest.raises(parity.ParityError, match="after 5 SGD steps"):
        parity.check(nn.Conv1d(4, 4, 3), torch.randn(2, 4, 9), backend="cpu")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bits_can_fail_too(install, dtype):
    install(Wrong("back", 8 * torch.finfo(dtype).eps))
    with pytest.raises(parity.ParityError, match="gradient of input"):
        parity.check(nn.Conv1d(4, 4, 3), torch.randn(2, 4, 9), dtype=dtype)


def sparse(indices, values):
    return torch.sparse_coo_tensor([indices], values, (5,), check_invariants=True)


@pytest.mark.parametrize(
    ("ours", "stock", "message"),
    [
        (
            sparse([1, 3], [1.0, 0.0]),
            sparse([1, 4], [1.0, 0.0]),
            r"indices\) differs at \(0, 1\): 3",
        ),
        (sparse([1, 3], [1.0, 2.0]), sparse([1, 3], [1.0, 2.5]), "2.0 here, and 2.5"),
        (sparse([1], [1.0]), sparse([1], [1.0]).to_dense(), "is a sparse torch.float32"),
        (torch.tensor([1 + 1j]), torch.tensor([1 - 1j]), r"\(1\+1j\) here, and \(1-1j\)"),
        (torch.tensor(10**6), torch.tensor(10**6 + 1), r"at \(\): 1000000 here"),
        (torch.tensor([math.inf, 1]), torch.tensor([math.inf, 2]), r"at \(1,\)"),
        (torch.ones(2), torch.ones(1, 2), r"shape \(2,\), and stock"),
        (torch.ones(2).half(), torch.ones(2), "float16"),
        (None, torch.zeros(2), "is none"),
    ],
)
def test_every_kind_of_difference(ours, stock, message):
    assert compare("case", {"t": stock}, {"t": stock.clone()}, Tolerance(0.01), {}) == 0
    with pytest.raises(parity.ParityError, match=f"case: t.*{message}"):
        compare("case", {"t": ours}, {"t": stock}, Tolerance(0.01), {})


def test_tolerances_follow_the_dtype_and_the_reduction():
    assert rounding(torch.float32, 100) == pytest.approx(22 * 2**-23)
    assert rounding(torch.float32, 10_000) == pytest.approx(202 * 2**-23)
    assert rounding(torch.bfloat16, 100) == pytest.approx(2**-6, rel=1e-3)


def test_a_buffer_is_compared():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.kernels = nn.Linear(4, 4), nn.Buffer(torch.tensor(0))

        def forward(self, x):
            self.kernels += type(self.layer) is not nn.Linear
            return self.layer(x)

    with pytest.raises(parity.ParityError, match="kernels differs at"):
        parity.check(Counts(), {"x": torch.randn(3, 4)}, backend="cpu")


def test_a_users_model_is_left_alone_and_keeps_its_own_masks(products):
    model, x = mlp(16, 16, 8), torch.randn(5, 16)
    wb.sparsify(model, pattern="unstructured", sparsity=0.75, exclude="2", backend="masked")
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    results = parity.check(model, x)
    assert products and [target.backend for target in results] == ["masked", "cpu"]
    records = list(results.values())[1].report.values()
    assert [(r.backend, r.sparsity) for r in records] == [("cpu", 0.75), ("torch", 0)]
    assert "1 on cpu" in repr(results) and "not run: back end 'cutlass' needs CUDA" in repr(results)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state) and model[0].weight.grad is None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "cutlass", "dtype": torch.float16}, wb.BackendError, "needs CUDA"),
        ({"patern": "2:4"}, wb.InputError, "Did you mean 'pattern'"),
        ({"dtype": "bf16"}, wb.InputError, "torch.dtype"),
        ({"layers": "nothing"}, wb.InputError, "unknown layer"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        parity.check(nn.Linear(4, 4), torch.ones(4), **options)


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        ('cp "$1/input" "$1/input_gradient"', parity.ParityError, "in C..: input_gradient differs"),
        ('rm "$1/weight_gradient"', parity.ParityError, "weight_gradient is none"),
        ('truncate -s 8 "$1/output"', parity.ParityError, r"shape \(2,\)"),
        ('truncate -s 8 "$1/mask"; "$0" "$1"', wb.BackendError, "mask is not of the size"),
        ('sed -i s/y.1/y\\ 2/ "$1/layer.txt"; "$0" "$1"', wb.BackendError, "not of format 1"),
    ],
)
def test_the_programs_files_are_really_read(script, error, message):
    with pytest.raises(error, match=message):
        program.run_program(["sh", "-c", f'"$0" "$@"; {script}', parity_build.for_cpu()], CONV2D)


def test_the_program_holds_no_python():
    linked = run("ldd", parity_build.for_cpu()).stdout
    assert "libstdc++" in linked and not re.search("libpython|libtorch", linked)


def test_the_command():
    said = python("-m", "workbench.parity", "--only", "gru")
    assert "| GRU | passed | unsupported: no kernel for GRU | not run here |" in said.stdout
    assert "not running cutlass" in said.stderr


def test_a_changed_entry_a_failure_and_a_layer_with_no_case_each_fail(monkeypatch, install, capsys):
    monkeypatch.setattr(command, "CASES", CONV2D)
    monkeypatch.setattr(registry, "kinds", lambda: ["Conv2d"])
    page = Path("page.md")
    page.write_text("Before\n\n| Layer | cutlass |\n|---|---|\n| Conv2d | passed |\n\nAfter\n")
    command.parity_command(["--write", "page.md"])
    written = page.read_text()
    assert "| Conv2d | passed | passed | passed | not run here | not run here | passed |" in written
    assert written.startswith("Before\n\n|") and written.endswith("|\n\nAfter\n")
    command.parity_command(["--check", "page.md"])

    page.write_text(written.replace("passed | passed", "passed | unsupported: no kernel", 1))
    with pytest.raises(
        parity.ParityError, match="Conv2d, cpu: unsupported: no kernel is now passed"
    ):
        command.parity_command(["--check", "page.md", "--backend", "cpu"])
    install(Wrong("forward", 0.5))
    with pytest.raises(parity.ParityError, match="Conv2d: reflect, cpu on cpu"):
        command.parity_command(["--write", "page.md", "--backend", "cpu"])
    assert "FAILED" in capsys.readouterr().out and "FAILED" not in page.read_text()


def test_a_registered_layer_needs_a_case(monkeypatch):
    monkeypatch.setattr(registry, "_added", [])
    wb.add_supported_layer(nn.Bilinear)
    assert command.uncovered([c for c in CASES if c.layer != "Conv3d"]) == ["Conv3d", "Bilinear"]
