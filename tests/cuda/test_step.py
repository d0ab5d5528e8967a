"""The Triton kernels of the optimizer's hooks: in Triton's interpreter, or on the real GPU."""

import collections
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import greedy_mask, integers
from tests.processes import python
from workbench import backends
from workbench.backends import MASKED
from workbench.backends.triton import step, step_trials
from workbench.native import gpu
from workbench.patterns import NM

ON_GPU = "WORKBENCH_TEST_GPU" in os.environ
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
BOTH_WAYS = NM(2, 4, transposable=True)
pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), *[pytest.mark.gpu] * ON_GPU]


@pytest.fixture
def fused(monkeypatch):
    """`launched` counts each kernel's launches."""
    backend, launch = step.StepBackend(), step.launch
    backend.fused, backend.launched = True, collections.Counter()

    def counted(kernel, *arguments):
        backend.launched[kernel.fn.__name__] += 1
        launch(kernel, *arguments)

    monkeypatch.setattr(gpu, "DEVICE_TYPE", DEVICE.type)
    monkeypatch.setattr(step, "launch", counted)
    return backend


def awkward(*shape, dtype):
    info = torch.finfo(dtype)
    special = [0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan, -math.nan, info.tiny / 4, -info.max]
    values = torch.tensor(special)[torch.randint(len(special), shape)]
    return torch.where(torch.rand(shape) < 0.4, values, torch.randn(shape)).to(dtype)


def assert_same_bits(ours, expected, part):
    ours = ours.cpu()
    if ours.is_floating_point():  # which NaN it is may differ
        assert torch.equal(ours.isnan(), expected.isnan()), part
        ours, expected = (t.masked_fill(t.isnan(), 0).double() for t in (ours, expected))
        assert torch.equal(ours.signbit(), expected.signbit()), part
    assert torch.equal(ours, expected), part


@pytest.mark.parametrize("by_sign", [False, True])
@pytest.mark.parametrize("pattern", [NM(2, 4), BOTH_WAYS, NM(1, 1), NM(2, 3), NM(5, 16)], ids=str)
def test_masks_follow_the_rule_with_ties_and_ragged_edges(fused, pattern, by_sign):
    weights = integers(37, 70), awkward(21, 18, dtype=torch.bfloat16).T, torch.zeros(1, 3).half()
    for weight in weights:
        scores = weight if by_sign else weight.abs()
        expected = greedy_mask(scores, pattern.n, pattern.m, pattern.transposable)
        assert torch.equal(fused.choose(weight.to(DEVICE), pattern, by_sign).cpu(), expected)
    assert fused.launched.total() == len(weights)


def test_many_tiles_get_the_masks_of_plain_torch(fused, monkeypatch):
    """Few tiles take many rounds to settle."""
    monkeypatch.setattr(step, "_TILED_SPAN", step._TILED_SPAN if ON_GPU else 2**20)
    weight = torch.randn(1024, 1024)
    expected = MASKED.choose(weight, BOTH_WAYS)
    assert torch.equal(fused.choose(weight.to(DEVICE), BOTH_WAYS).cpu(), expected)


LAYOUTS = {
    "matrix": ((13, 22), lambda t: t),
    "transposed": ((22, 13), lambda t: t.T),
    "convolution": ((6, 9, 2, 3), lambda t: t.movedim((0, 1), (-2, -1))[None]),
    "grouped": ((2, 5, 6, 3), lambda t: t.movedim(-1, 1)),
}


@pytest.mark.parametrize(
    ("dtype", "layout", "pattern"),
    [
        *((dtype, "matrix", NM(2, 4)) for dtype in step.DTYPES),
        (torch.bfloat16, "matrix", BOTH_WAYS),
        (torch.float32, "transposed", BOTH_WAYS),
        (torch.float32, "convolution", BOTH_WAYS),
        (torch.float16, "convolution", NM(3, 6)),
        (torch.float32, "grouped", NM(2, 4)),
    ],
    ids=str,
)
def test_every_pass_gives_the_bits_of_plain_torch_on_the_cpu(fused, dtype, layout, pattern):
    shape, as_stack = LAYOUTS[layout]
    start = awkward(2, *shape, dtype=dtype)
    ours = step_trials.results(fused, *map(as_stack, start.to(DEVICE, copy=True)), pattern)
    plain = step_trials.results(MASKED, *map(as_stack, start), pattern)
    for (part, result), (_, expected) in zip(ours, plain, strict=True):
        assert_same_bits(result, expected, part)
    assert (fused.launched["restore"], fused.launched["mask_counts"]) == (6, 2)
    assert fused.launched["select_in_rows"] + fused.launched["select_in_tiles"] == 4
    assert fused.launched["soft_threshold"] == 2 * (layout != "grouped")


def test_the_statistics_span_many_programs(fused):
    weight, latent = integers(2, 35, 300)
    mask, previous = torch.rand(2, 35, 300) < 0.5
    weight[7], weight[:, 290], history = 0, 0, torch.randint_like(mask.byte(), 4)
    for own in (latent, None):
        tensors = [t if t is None else t.to(DEVICE) for t in (weight, own, mask, previous, history)]
        ours = fused.mask_counts(*tensors[:2], tensors[2:], 4)
        expected = MASKED.mask_counts(weight, own, (mask, previous, history), 4)
        assert ours.totals == expected.totals
        assert all(map(torch.equal, (t.cpu() for t in ours[1:]), expected[1:]))


def test_the_self_test_notices_a_wrong_kernel(fused, monkeypatch):
    step_trials.require_plain_results(fused, DEVICE, torch.bfloat16)
    monkeypatch.setattr(step, "_restore", lambda *_, **__: None)
    with pytest.raises(wb.BackendError, match="restoring"):
        step.self_test(DEVICE)


def trainable(backend, device, method, pattern, monkeypatch):
    """Returns the Sparsifier and a step, whose gradient and arithmetic are alike on any device."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 24, bias=False), nn.Conv1d(8, 4, 3, bias=False))
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=1 / 16)
    with monkeypatch.context() as patch:
        patch.setattr(backends, "resolve", lambda *_: backend)
        sparsifier = wb.sparsify(model, optimizer, method, pattern, total_steps=8, backend="masked")

    def take_step():
        for weight in model.parameters():
            weight.grad = torch.randn(weight.shape).to(weight)
        optimizer.step()

    return sparsifier, take_step


@pytest.mark.parametrize(
    ("method", "pattern", "launches"),
    [
        ("sr_ste", "2:4t", {"restore", "select_in_tiles"}),
        ("sr_ste", "1:8", {"restore", "select_in_rows"}),
        ("s_ste", "2:4", {"restore", "select_in_rows", "soft_threshold"}),
        ("magnitude", "2:4", {"apply_mask"}),
    ],
)
def test_a_run_is_the_cpus_in_one_launch_a_pass(fused, monkeypatch, method, pattern, launches):
    runs = []
    for backend, device in ((MASKED, "cpu"), (fused, DEVICE)):
        sparsifier, take_step = trainable(backend, device, method, pattern, monkeypatch)
        for _ in range(3):
            fused.launched.clear()
            take_step()
        runs.append(sparsifier)
    assert fused.launched == dict.fromkeys(launches, 2)
    plain, ours = (run.state_dict()["layers"] for run in runs)
    for name in plain:
        for key, expected in plain[name].items():
            if isinstance(expected, torch.Tensor):
                assert_same_bits(ours[name][key], expected, key)


if not ON_GPU:

    @pytest.mark.parametrize(
        ("method", "dtype", "expected"),
        [("sr_ste", torch.float32, 27), ("sr_ste", torch.bfloat16, 15), ("ste", torch.float32, 19)],
        ids=str,
    )
    def test_the_bytes_that_a_step_moves_for_each_weight(
        fused, monkeypatch, method, dtype, expected
    ):
        """Memory moves in sectors of 32 bytes, however few of those a kernel wants."""
        from triton.runtime.interpreter import InterpreterBuilder

        model = nn.Linear(64, 64, bias=False, dtype=dtype)
        optimizer, sectors = torch.optim.SGD(model.parameters(), lr=1e-5), set()
        monkeypatch.setattr(backends, "resolve", lambda *_: fused)
        wb.sparsify(model, optimizer, method, "2:4t", backend="masked")
        model.weight.grad = torch.randn_like(model.weight)
        optimizer.step()

        def watch(name, place):
            real = getattr(InterpreterBuilder, name)

            def access(builder, pointers, *rest):
                touched = np.unique(pointers.data[rest[place].data] // 32)
                sectors.update((fused.launched.total(), name, own) for own in touched)
                return real(builder, pointers, *rest)

            monkeypatch.setattr(InterpreterBuilder, name, access)

        watch("create_masked_load", 0)
        watch("create_masked_store", 1)
        optimizer.step()
        assert expected <= 32 * len(sectors) / model.weight.numel() < expected + 0.1

    @pytest.mark.cuda
    def test_every_kernel_compiles_for_each_gpu():
        python(Path(__file__).with_name("compile_step.py"), TRITON_INTERPRET=None)
