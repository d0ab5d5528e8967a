"""Convolutions lowered to the sparse GEMM, and the parity harness's cases on tensor cores."""

import random

import pytest
import torch
from torch import nn

import workbench as wb
from tests.nn.convolutions import as_integers, assert_like_stock, random_convolution
from tests.oracles import integers
from workbench.parity_checks.cases import CASES
from workbench.parity_checks.command import entry
from workbench.parity_checks.targets import Target

F16, B16 = torch.float16, torch.bfloat16


def placed(site, layer, x, dtype=F16):
    """fp16 holds every sum of these small integers exactly."""
    return layer.to(site.gpu.device, dtype), x.to(site.gpu.device, dtype)


@pytest.mark.parametrize(
    "options",
    [
        {"pattern": "2:4t"},
        {"pattern": "2:4"},
        {"pattern": "2:4t", "serialization": {"mode": "input_channels", "factor": 5}},
        {"pattern": "2:4t", "serialization": {"mode": "reducing_dim", "factor": 2}},
    ],
    ids=["2:4t", "2:4", "in rows", "in channels"],
)
def test_any_geometry(site, options):
    rng = random.Random(0)
    for _ in range(8):
        layer, x = placed(site, *random_convolution(rng, least_channels=4, most=1))
        site.products.clear()
        record = assert_like_stock(layer, x, backend=site.backend, **options)
        assert record.backend == site.backend
        if "serialization" not in options:  # in two passes each way
            assert len(site.products) == layer.groups * (4 if options["pattern"] == "2:4t" else 2)


@pytest.mark.parametrize("dtype", [B16, F16], ids=str)
def test_the_parity_cases(site, dtype):
    target, ran = Target(site.gpu.device, site.backend, dtype), set()
    for case in CASES if site.gpu.device.type == "cuda" else CASES[dtype == F16 :: 7]:
        before = len(site.products)
        passed = entry(case, target) == "passed"
        assert passed == (len(site.products) > before), case.name
        ran |= {case.layer} if passed else set()
    assert {"Linear", "Conv2d"} <= ran


def test_a_budget_bounds_the_unfolded_input(site):
    layer, x = placed(site, as_integers(nn.Conv2d(8, 8, 3), most=1), integers(2, 8, 30, 30, most=1))
    plan = assert_like_stock(layer, x, backend=site.backend, memory_budget="600 kB").plan
    assert "input_channels" in plan
    assert 2 * 128 * max(tokens for _, tokens in site.products) < 600_000 / 4


def test_a_weight_written_outside_its_mask(site):
    layer, x = placed(site, nn.Conv1d(8, 8, 3), integers(2, 8, 9, most=1))
    wb.sparsify(layer, backend=site.backend)
    with torch.no_grad():
        layer.weight.fill_(1), layer.bias.zero_()
    assert torch.equal(layer(x), nn.functional.conv1d(x.float(), layer.weight.float()).half())


@pytest.mark.parametrize(("times", "backend"), [([3, 2], "cusparselt"), ([2, 3], "masked")])
@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
def test_auto_times_a_convolution_and_says_so(pretend, times, backend):
    gpu = pretend("sm_100", compiler=False)
    model = nn.Sequential(nn.Conv2d(8, 32, 1), nn.Conv2d(32, 32, 3)).to(B16)
    sparsifier, gpu.times = wb.sparsify(model), lambda works: times
    for _ in range(2):
        model(torch.randn(2, 8, 6, 6, dtype=B16))
    narrow, wide = sparsifier.report().values()
    assert (narrow.backend, narrow.note) == ("masked", "dense is faster below 16 channels")
    assert wide.backend == backend and "timed against dense at 32 tokens" in wide.note
    assert gpu.timings == 1
