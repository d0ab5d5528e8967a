"""Self-tests, `auto` and tuning, on the host. Times are dictated: nothing here measures speed."""

import json
import shutil
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import workbench as wb
from tests.cuda import host
from workbench import backends
from workbench.backends import rules
from workbench.backends.cuda import choice, cutlass
from workbench.models import GPT
from workbench.native.cuda import CudaKernels
from workbench.nn import SemiSparseLinear

CPU, B16 = torch.device("cpu"), torch.bfloat16


def sparse_layer():
    layer = nn.Linear(32, 16, dtype=B16)
    return layer, wb.sparsify(layer, pattern="2:4t")


def placed(sparsifier):
    record = sparsifier.report()["weight"]
    return record.backend, record.note


def test_auto_says_once_why_it_has_no_cutlass_and_times_the_other(pretend):
    gpu = pretend("sm_90a", compiler=False)
    with pytest.warns(
        wb.WorkbenchWarning, match="not using back end 'cutlass': nvcc was not"
    ) as said:
        layer, sparsifier = sparse_layer()
        sparse_layer()
    assert len(said) == 1
    assert placed(sparsifier) == ("cusparselt", "timed against dense at first use")
    gpu.times = lambda works: [3, 2]
    for tokens in (64, 63, 64):
        layer(torch.randn(tokens, 32, dtype=B16))
    assert gpu.timings == 1
    assert placed(sparsifier) == (
        "cusparselt",
        "timed against dense at 64 tokens, cusparselt 1.50x",
    )
    with pytest.raises(wb.BackendError, match="'cutlass' cannot run here: nvcc was not found"):
        wb.sparsify(nn.Linear(8, 8), backend="cutlass")


@pytest.mark.filterwarnings("ignore:not using back end 'cutlass'")
def test_auto_drops_what_is_slower_than_dense_for_that_size_alone(pretend):
    gpu = pretend("sm_100")
    (layer, sparsifier), x = sparse_layer(), torch.randn(500, 32, dtype=B16, requires_grad=True)
    gpu.times = lambda works: [1, 2]
    with pytest.warns(
        wb.WorkbenchWarning, match="16x32 .* stock torch: .* 8 tokens, cusparselt 0.50x"
    ):
        assert "Addmm" in layer(x[:8]).grad_fn.name()
    assert placed(sparsifier)[0] == "masked"
    gpu.times = lambda works: [2, 1]
    assert "EagerLinear" in layer(x).grad_fn.name()
    assert placed(sparsifier)[0] == "cusparselt"


@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
def test_a_run_time_layer_on_stock_torch_still_prunes(pretend):
    pretend("sm_100").times = lambda works: [1, 2]
    layer, x = (
        SemiSparseLinear(32, 16, dtype=B16),
        torch.randn(8, 32, dtype=B16, requires_grad=True),
    )
    results = [
        (y := own(x), *torch.autograd.grad(y.sum(), [x, layer.weight]))
        for own in (layer, SemiSparseLinear.from_dense(layer.to_dense(), backend="masked"))
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("call", "part"), [(0, "forward"), (1, "input gradient")])
def test_a_back_end_that_fails_its_self_test(pretend, monkeypatch, call, part):
    pretend("sm_100")
    real, calls = torch._cslt_sparse_mm, iter(range(100))
    monkeypatch.setattr(
        torch, "_cslt_sparse_mm", lambda *a, **k: real(*a, **k) + (next(calls) == call)
    )
    with pytest.warns(wb.WorkbenchWarning) as said:
        layer, sparsifier = sparse_layer()
    assert "sm_80, sm_86" in str(said[0].message) and "this GPU is sm_100" in str(said[0].message)
    assert f"'cusparselt': it failed its self-test on host as sm_100 ({part}" in str(
        said[1].message
    )
    assert placed(sparsifier)[0] == "masked" and wb.check_mask(layer.weight, "2:4t")
    with pytest.raises(wb.BackendError, match="failed its self-test"):
        SemiSparseLinear(8, 8, backend="cusparselt")


def test_auto_drops_a_back_end_that_refuses_one_size(pretend, monkeypatch):
    def refuse(matrix):
        raise RuntimeError("operation not supported")

    pretend("sm_100")
    with pytest.warns(wb.WorkbenchWarning, match="cutlass"):
        layer, sparsifier = sparse_layer()
    monkeypatch.setattr(torch, "_cslt_compress", refuse)
    x = torch.randn(8, 32, dtype=B16)
    with pytest.warns(wb.WorkbenchWarning, match=r"cusparselt failed \(operation not supported"):
        assert torch.equal(layer(x), nn.functional.linear(x, layer.weight, layer.bias))
    assert placed(sparsifier)[0] == "masked" and "not supported" in placed(sparsifier)[1]


def convolution():
    return nn.Conv1d(16, 16, 3, dtype=B16), torch.zeros(2, 16, 9, dtype=B16, requires_grad=True)


def linear():
    return nn.Linear(32, 16, dtype=B16), torch.zeros(8, 32, dtype=B16, requires_grad=True)


@pytest.mark.filterwarnings("ignore:not using back end 'cutlass'")
@pytest.mark.parametrize("make", [linear, convolution])
@pytest.mark.parametrize(
    ("call", "part", "factor"),
    [(0, "output", 0), (0, "output", torch.nan), (1, "input gradient", 0)],
)
def test_a_fast_rival_that_is_wrong_is_dropped(pretend, monkeypatch, make, call, part, factor):
    """It is wrong for one token, and the layer's own input, being zero, would not show it."""
    pretend("sm_100").times = lambda works: [9, 1]
    layer, x = make()
    sparsifier = wb.sparsify(layer, pattern="2:4t")
    real, calls = torch._cslt_sparse_mm, iter(range(100))

    def faulty(*arguments, **options):
        y = real(*arguments, **options)
        y[3] *= factor if next(calls) == call else 1
        return y

    monkeypatch.setattr(torch, "_cslt_sparse_mm", faulty)
    with pytest.warns(wb.WorkbenchWarning) as said:
        layer(x)
    assert f"cusparselt failed (its {part} differs from stock torch's)" in str(said[0].message)
    assert placed(sparsifier)[0] == "masked"


@pytest.mark.filterwarnings("ignore:not using back end 'cutlass'")
def test_a_race_that_does_not_fit_in_memory_leaves_the_layer_dense(pretend, monkeypatch):
    def refuse(matrix):
        raise torch.OutOfMemoryError

    pretend("sm_100")
    (layer, _), x = sparse_layer(), torch.randn(8, 32, dtype=B16)
    monkeypatch.setattr(torch, "_cslt_compress", refuse)
    with pytest.warns(wb.WorkbenchWarning, match="stock torch: the GPU was too full"):
        assert torch.equal(layer(x), nn.functional.linear(x, layer.weight, layer.bias))


SLICED = {"serialization": {"mode": "reducing_dim", "factor": 2}}


@pytest.mark.filterwarnings("ignore:not using back end 'cutlass'")
@pytest.mark.parametrize(
    ("make", "shape", "options"),
    [
        (lambda: nn.Linear(38, 22), (9, 38), {"method": wb.methods.STE(mvue=True)}),
        (lambda: nn.Linear(38, 22), (9, 38), {"method": "bi_mask", "pattern": "2:4"}),
        (lambda: nn.Linear(38, 22), (9, 38), SLICED),
        (lambda: nn.Conv2d(36, 34, 3, 2, 1, groups=2), (2, 36, 6, 5), {}),
        (lambda: nn.Conv1d(18, 16, 3, padding=1, padding_mode="reflect"), (2, 18, 6), SLICED),
        (lambda: nn.ConvTranspose1d(18, 16, 3, 2, 1, 1), (2, 18, 6), {}),
    ],
    ids=["MVUE", "a second mask", "slices", "groups", "padded slices", "transposed"],
)
def test_a_rival_that_is_right_is_not_dropped(pretend, make, shape, options):
    pretend("sm_100").times, layer = lambda works: [2, 1], make()
    optimizer = torch.optim.SGD(layer.parameters())
    sparsifier = wb.sparsify(layer, optimizer, **{"pattern": "2:4t"} | options)
    with torch.autocast("cpu", B16):
        layer(torch.randn(shape, requires_grad=True))
    assert placed(sparsifier)[0] == "cusparselt" and "2.00x" in placed(sparsifier)[1]


class Operators(TorchDispatchMode):
    """The names of those that `work` calls, but for views."""

    def __init__(self, work):
        super().__init__()
        self.names = Counter()
        with self:
            work()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.update([] if func.is_view else [func.overloadpacket.__name__])
        return func(*args, **kwargs or {})


def raced(gpu, layer, x):
    """What dense and its rival each did when they were timed."""
    seen = []
    gpu.times = lambda works: seen.extend(Operators(work).names for work in works) or [2, 1]
    state = torch.get_rng_state()
    with torch.autocast("cpu", B16):
        layer(x)
    assert torch.equal(torch.get_rng_state(), state)
    return seen


@pytest.mark.filterwarnings("ignore:not using back end 'cutlass'")
def test_the_race_is_of_whole_layers_and_its_dense_is_stock_torch(pretend):
    gpu, (layer, x) = pretend("sm_100"), linear()
    wb.sparsify(layer.float(), pattern="2:4t")
    dense, ours = raced(gpu, layer, x)
    assert dense.pop("linear", 0) + dense.pop("mm") == 3 and dense == {"_to_copy": 2}
    assert (ours["_cslt_sparse_mm"], ours["mm"]) == (2, 1)
    layer, x = convolution()
    wb.sparsify(layer, pattern="2:4t")
    assert raced(gpu, layer, x)[0] == {"convolution": 1, "convolution_backward": 1}


@pytest.mark.filterwarnings("ignore:not using back end 'cutlass'")
@pytest.mark.parametrize("make", [linear, convolution])
@pytest.mark.parametrize("weight", ["trained", "pruned once", "gathered"])
def test_the_race_counts_the_wait_for_a_weight_that_nobody_vouches_for(pretend, make, weight):
    gpu, (layer, x) = pretend("sm_100"), make()
    optimizer = None if weight == "pruned once" else torch.optim.SGD(layer.parameters())
    wb.sparsify(layer, optimizer, pattern="2:4t")
    if weight == "gathered":  # as fully_shard does, before each call
        layer.weight = nn.Parameter(layer.weight.detach().clone())
    assert raced(gpu, layer, x)[1]["_local_scalar_dense"] == (0 if weight == "trained" else 2)


@pytest.mark.filterwarnings("ignore:not using back end 'cutlass'")
def test_the_race_counts_the_copy_of_a_weight_that_lies_transposed(pretend, monkeypatch):
    gpu, (layer, x), strides = pretend("sm_100"), linear(), set()
    layer.weight.data = layer.weight.data.T.contiguous().T  # as Hugging Face's Conv1D has it
    wb.sparsify(layer, pattern="2:4t")
    backend = backends.resolve("cusparselt", CPU)
    forward = backend.forward
    monkeypatch.setattr(backend, "forward", lambda *a: strides.add(a[1].stride()) or forward(*a))
    assert raced(gpu, layer, x) and strides == {(1, 16)}


@pytest.mark.parametrize("options", [{"method": "dense"}, {"layers": "*.up"}, {}], ids=str)
@pytest.mark.parametrize("name", ["masked", "cusparselt"])
def test_a_named_back_end_also_prunes_the_activation(pretend, name, options):
    pretend("sm_100")
    model = GPT(16, context=8, width=16, depth=1, heads=1, activation="relu2_2to4").to(B16)
    sparsifier = wb.sparsify(model, backend=name, **options)
    model(tokens := torch.zeros(1, 8, dtype=torch.long))
    assert set(choice.for_device(CPU)._loaded) == {name} - {"masked"}
    with pytest.warns(wb.WorkbenchWarning, match="not using back end 'cutlass'"):
        sparsifier.finalize()(tokens)  # which names none


def test_a_gpu_with_no_sparse_tensor_cores(pretend):
    pretend("sm_100").capability = (7, 5)
    with pytest.raises(wb.BackendError, match="no sparse tensor cores"):
        wb.sparsify(nn.Linear(8, 8), backend="cusparselt")


@pytest.mark.filterwarnings("ignore:not using back end 'cutlass'")
def test_what_must_wait_is_refused_inside_a_capture_and_works_after_it(pretend):
    gpu, layer = pretend("sm_100"), SemiSparseLinear(32, 16, dtype=B16)
    gpu.times, x = lambda works: [2, 1], torch.randn(64, 32, dtype=B16)
    for tokens, what in ((8, "self-test"), (64, "timing a new shape")):
        gpu.in_capture = True
        with pytest.raises(wb.BackendError, match=f"{what} waits.*once before capturing"):
            layer(x[:tokens])
        gpu.in_capture = False
        outside = layer(x[:tokens])
        gpu.in_capture = True
        assert torch.equal(layer(x[:tokens]), outside)


@pytest.mark.cuda
@pytest.mark.parametrize(("times", "winner"), [([3, 1, 2], "cutlass"), ([3, 2, 1], "cusparselt")])
def test_auto_takes_the_fastest(pretend, times, winner):
    pretend("sm_80").times = lambda works: times
    layer, sparsifier = sparse_layer()
    layer(torch.randn(8, 32, dtype=B16))
    assert placed(sparsifier)[0] == winner


@pytest.mark.cuda
@pytest.mark.parametrize("broken", ["last tile", "select", "repair"])
def test_the_self_test_reaches_every_kernel_that_training_needs(pretend, monkeypatch, broken):
    pretend("sm_80")
    real = CudaKernels._call

    def call(self, name, *arguments):
        real(self, name, *arguments)
        last_tile = name == "wb_gemm" and arguments[0] == self.tiles()[-1]
        if name == f"wb_{broken}" or (last_tile and broken == "last tile"):
            output = [a for a in arguments if isinstance(a, torch.Tensor)][-1]
            output[5, 5] = not output[5, 5]

    monkeypatch.setattr(CudaKernels, "_call", call)
    with pytest.raises(wb.BackendError, match="failed its self-test"):
        backends.resolve("cutlass", CPU)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("arch", "tiles"), [("sm_80", [0, 1, 2]), ("sm_86", [0, 2]), ("sm_90a", [*range(7)])]
)
def test_only_tiles_that_fit_in_shared_memory_are_offered(arch, tiles):
    assert CudaKernels(host.library(arch), host.HostGpu(arch)).tiles() == tiles


@pytest.mark.cuda
def test_the_fastest_tile_is_remembered_across_processes(pretend, monkeypatch, tmp_path):
    library, used = shutil.copy(host.library("sm_80"), tmp_path / "own.so"), []
    gemm = CudaKernels.gemm
    monkeypatch.setattr(
        CudaKernels, "gemm", lambda s, tile, *a: used.append(tile) or gemm(s, tile, *a)
    )

    def in_a_new_process(times):
        gpu = pretend("sm_80")
        monkeypatch.setattr(cutlass.cuda_build, "build", lambda arch: library)
        gpu.times, backend = lambda works: times, choice.for_device(CPU).load("cutlass")
        for _ in range(2):
            x, weight = torch.zeros(8, 128, dtype=B16), torch.zeros(128, 128, dtype=B16)
            backend.forward(x, weight, None, rules.HELD, None)
        return used[-1], gpu.timings

    assert in_a_new_process([3, 2, 1]) == (2, 1)
    assert in_a_new_process([1, 2, 3]) == (2, 0)
    (file,) = tmp_path.glob("own.*.json")
    assert json.loads(file.read_text())["format"] == 1
    file.write_text("[damaged")
    assert in_a_new_process([3, 1, 2]) == (1, 1)
