"""The `triton` back end against dense torch: under Triton's interpreter, or on the real GPU.

Small integers make every result exact. The interpreter has no bf16 arithmetic, so only a GPU
tests that dtype.
"""

import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.cuda.conftest import ON_GPU, Site
from tests.cuda.parity import assert_exact, expected, make_layer, outputs
from tests.cuda.test_learner import no_waiting
from tests.oracles import integers
from tests.processes import python
from workbench import backends
from workbench.backends import rules
from workbench.backends.triton import block_products
from workbench.native import gpu, machine
from workbench.parity_checks.cases import CASES
from workbench.parity_checks.command import entry
from workbench.parity_checks.targets import Target
from workbench.patterns import parse_pattern
from workbench.sparsity.methods import BY_NAME

F16, B16 = torch.float16, torch.bfloat16
DTYPES = [F16, B16] if ON_GPU else [F16]
SHAPE = (20, 64, 96)  # tokens, outputs, inputs
# Under `auto`, a layer that is yet to be placed asks for the 2:4 back ends too.
auto = pytest.mark.filterwarnings("ignore:not using back end 'cu")


@pytest.fixture(params=[pytest.param("triton", marks=[pytest.mark.gpu] * ON_GPU)])
def site(request, monkeypatch):
    """Its `products` are the names of those that have run since the self-test."""
    if ON_GPU:
        own = gpu.find(torch.device("cuda", 0))
    else:
        own = request.getfixturevalue("pretend")("sm_100")
    backends.resolve(request.param, own.device)
    products = []
    for name in ("multiply", "sampled_gradient"):
        real = getattr(block_products, name)
        monkeypatch.setattr(
            block_products, name, lambda *a, n=name, f=real: products.append(n) or f(*a)
        )
    return Site(request.param, own, products)


def sparsified(site, shape=SHAPE, dtype=F16, pattern="block:32x32", bias=True, **options):
    layer, x, dy = make_layer(site, None, shape, dtype, bias)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    options = {"backend": site.backend, "sparsity": 0.6} | options
    return wb.sparsify(layer, optimizer, pattern=pattern, **options), layer, x, dy


def rounded(wanted, dtype):
    return [t.to(dtype).double() for t in wanted]


def assert_trains_exactly(site, sparsifier, layer, x, dy):
    wanted = rounded(expected(layer, x, dy), dy.dtype)
    wanted[2] *= sparsifier.masks()["weight"].cpu()
    with site.autocast(dy.dtype):
        y = layer(x)
    y.backward(dy)
    assert_exact([y, x.grad, *(p.grad for p in layer.parameters())], wanted)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("pattern", "shape", "bias"),
    [
        ("block:32x32", (1, 33, 70), True),
        ("block:64x64", (130, 128, 128), False),
        ("block:128x128", (9, 257, 200), True),
        ("block:48x80", (7, 50, 90), False),
    ],
)
def test_the_three_products(site, pattern, shape, bias, dtype):
    sparsifier, *rest = sparsified(site, shape, dtype, pattern, bias)
    assert_trains_exactly(site, sparsifier, *rest)
    assert site.products == ["multiply", "multiply", "sampled_gradient"]
    assert sparsifier.report()["weight"].backend == "triton"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_fp32_weight_is_rounded_as_autocast_would(site, dtype):
    sparsifier, layer, x, dy = sparsified(site, dtype=torch.float32)
    weight = layer.weight.detach().clone()
    layer.weight.data *= 1 - 2**-14  # which rounds back up, and would not if it were cut short
    with site.autocast(dtype):
        y = layer(x)
    y.backward(dy.to(dtype))
    layer.weight.data.copy_(weight)
    wanted = expected(layer, x, dy)[:3]
    wanted[2] *= sparsifier.masks()["weight"].cpu()
    assert_exact([y, x.grad, layer.weight.grad], wanted)
    assert (y.dtype, len(site.products)) == (dtype, 3)


def test_empty_blocks_are_skipped_and_minus_zero_is_empty(site):
    _, layer, x, _ = sparsified(site)
    layer.weight.data[:, :32] = -0.0
    wanted = layer(x)
    x.data[:, :32] = torch.nan
    assert torch.equal(layer(x), wanted)


def test_a_write_outside_the_mask_is_computed_with(site):
    sparsifier, layer, x, dy = sparsified(site)
    row, column = (~sparsifier.masks()["weight"]).nonzero()[-1]
    layer.weight.data[row, column] = 2
    assert_exact(outputs(layer, x, dy), expected(layer, x, dy))  # with the whole weight gradient
    assert site.products == ["multiply"] * 2
    layer.weight.data[row, column] = torch.nan
    assert layer(x)[:, row].isnan().all()


def test_a_kept_block_of_zeros_gets_its_gradient(site):
    sparsifier, layer, x, dy = sparsified(site)
    layer.weight.data.zero_()
    assert_trains_exactly(site, sparsifier, layer, x, dy)
    assert layer.weight.grad.any()


def test_operands_of_any_layout(site):
    sparsifier, layer, x, dy = sparsified(site)
    layer.weight.data = layer.weight.data.T.contiguous().T
    x = torch.cat([x, x], 1).detach()[:, 1:97].requires_grad_()
    assert_trains_exactly(site, sparsifier, layer, x, dy[:1, :1].add(3).expand_as(dy))


def test_lists_longer_than_a_chunk_and_tokens_in_several_parts(site, monkeypatch):
    monkeypatch.setattr(block_products, "CHUNK", 2)
    monkeypatch.setattr(block_products, "_LEAST_SHARE", 6)
    monkeypatch.setattr(machine, "processors", lambda device: 100)
    assert_trains_exactly(site, *sparsified(site, (20, 33, 130), sparsity=0.5))


def test_slices(site):
    slices = {"mode": "reducing_dim", "factor": 2}
    assert_trains_exactly(site, *sparsified(site, (5, 64, 64), serialization=slices))
    assert site.products.count("sampled_gradient") == 2


def test_compiled(site):
    torch.compiler.reset()
    sparsifier, layer, x, dy = sparsified(site)
    layer.compile(fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    assert_trains_exactly(site, sparsifier, layer, x, dy)
    assert site.products == ["multiply", "multiply", "sampled_gradient"]


def test_a_packed_file_is_served_from_one_packing(site, monkeypatch):
    sparsifier, _, x, dy = sparsified(site)
    wb.save_packed(stock := sparsifier.finalize(), "model.safetensors")
    ours = wb.load_packed("model.safetensors", nn.Linear(96, 64).to(x), site.backend)
    x, wanted = x.detach(), expected(stock, x, dy)[:1]
    assert_exact([ours(x)], wanted)
    monkeypatch.delattr(block_products, "pack")
    assert_exact([ours(x)], wanted)
    assert site.products == ["multiply"] * 2


@pytest.mark.parametrize("method", ["rigl", "set", "gmp"])
def test_training_matches_the_masked_back_end(site, method):
    """A loss that is linear in the output keeps every number a short binary fraction."""
    start, x, _ = make_layer(site, None, (4, 64, 96), torch.float32)
    options = {} if method == "gmp" else {"drop_fraction": 1.0}
    rule = BY_NAME[method](**options)
    slopes, results = integers(4, 4, 64, most=1).to(x.device, F16), []
    for backend in (site.backend, "masked"):
        layer, seen = copy.deepcopy(start), []
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.25)
        ramp = wb.schedules.Linear(end=2, initial=0.5, refresh_every=2)
        schedule = ramp if method == "gmp" else wb.schedules.Constant(refresh_every=2)
        options = {"sparsity": 0.5, "schedule": schedule, "total_steps": 8, "backend": backend}
        sparsifier = wb.sparsify(layer, optimizer, rule, "block:32x32", **options)
        for dy in slopes:
            optimizer.zero_grad()
            with site.autocast(F16):
                y = layer(x.detach())
            y.backward(dy)
            optimizer.step()
            seen.append((y, layer.weight.detach().clone(), sparsifier.masks()["weight"]))
        results.append(seen)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(seen[0][2], seen[1][2]) and "sampled_gradient" in site.products


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_parity_case_with_its_real_numbers(site, dtype):
    (case,) = (case for case in CASES if "large blocks" in case.name)
    assert entry(case, Target(site.gpu.device, site.backend, dtype)) == "passed" and site.products


def test_a_step_does_not_wait(site, monkeypatch):
    _, layer, x, dy = sparsified(site)
    layer(x).backward(dy)
    with no_waiting(site, monkeypatch):
        layer(x).backward(dy)
    assert len(site.products) == 6


@pytest.mark.gpu
def test_a_graph_replays_on_other_blocks(site):
    _, layer, x, dy = sparsified(site)
    results = []

    def work():
        results[:] = [t.detach() for t in outputs(layer, x, dy)]

    replay = site.gpu.captured(work)
    layer.weight.data.copy_(layer.weight.data.flip(0, 1))
    replay()
    assert_exact(results, expected(layer, x, dy))


@pytest.mark.gpu
def test_offsets_beyond_32_bits(site):
    _, layer, x, dy = sparsified(site, (2, 64, 64))
    wide = x.new_empty(3, 2**30 + 16)[:, :64].copy_(torch.cat([x, x])[:3].detach())
    dy = torch.cat([dy, dy])[:3]
    wanted = expected(layer, wide, dy)
    (y := layer(wide)).backward(dy)
    assert_exact([y, layer.weight.grad], [wanted[0], wanted[2] * layer.weight.grad.ne(0).cpu()])
    assert layer.weight.grad.any()


def test_what_it_has_no_kernel_for_runs_masked_and_says_so(site):
    model = nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 64), nn.Conv1d(64, 64, 1)])
    layers = {"0": "2:4", "1": {"pattern": "block:16x64", "sparsity": 0.5}}
    layers["2"] = {"pattern": "block:32x32", "sparsity": 0.5}
    report = wb.sparsify(model.to(site.gpu.device), layers=layers, backend="triton").report()
    assert {record.backend for record in report.values()} == {"masked"}
    assert ["32x32 or more" in record.note for record in report.values()] == [True, True, False]


@auto
@pytest.mark.filterwarnings("ignore:.*runs on stock torch")
def test_auto_is_right_whichever_it_takes(site):
    sparsifier, *rest = sparsified(site, backend="auto")
    assert_trains_exactly(site, sparsifier, *rest)
    assert "timed against dense at 20 tokens, triton " in sparsifier.report()["weight"].note


@auto
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.cuda)])
def test_auto_decides_again_as_the_weight_grows_sparser(pretend, compiled):
    torch.compiler.reset()
    own, layer = pretend("sm_100"), nn.Linear(64, 64, dtype=F16)
    nn.init.uniform_(layer.weight, 1, 2)  # in fp16, the usual start may draw a zero
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    options = {
        "sparsity": 0.75,
        "schedule": wb.schedules.Linear(end=3, refresh_every=1),
        "total_steps": 4,
    }
    sparsifier = wb.sparsify(layer, optimizer, "gmp", "block:32x32", **options)
    model = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer

    def step(times):
        optimizer.step()
        own.times = lambda works: times
        with torch.no_grad():
            for _ in range(2):
                model(torch.randn(4, 64, dtype=F16))
        record = sparsifier.report()["weight"]
        return record.sparsity, own.timings, record.backend

    assert step(None) == (0.25, 0, "masked")
    with pytest.warns(wb.WorkbenchWarning, match="stock torch: .* triton 0.50x"):
        assert step([1, 2]) == (0.5, 1, "triton" if compiled else "masked")
    assert step([2, 1]) == (0.75, 2, "triton")


@pytest.mark.parametrize(
    ("pattern", "side"),
    [("32x32", 32), ("64x128", 64), ("256x256", 128), ("48x48", 32), ("16x64", None)],
)
def test_the_tile_is_the_largest_that_divides_the_block(pattern, side):
    assert rules.BLOCKS.get(rules.of(parse_pattern(f"block:{pattern}", 0.9))) == side


@pytest.mark.cuda
def test_the_self_test_passes_and_notices_a_short_list(site, monkeypatch):
    backend, pack = backends.resolve("triton", site.gpu.device), block_products.pack
    backend.check_products(32, 253, 9, F16, torch.float32)

    def short(*arguments):
        packed = pack(*arguments)
        packed.lists[:, 0].sub_(1).clamp_(min=0)
        return packed

    monkeypatch.setattr(block_products, "pack", short)
    with pytest.raises(wb.BackendError, match=r"failed its self-test .*\(forward, 32x32"):
        backend.check_products(32, 96, 9, F16, F16)


@pytest.mark.cuda
def test_the_kernels_compile_to_tensor_core_instructions():
    done = python("-m", "tests.cuda.compile_blocks", TRITON_INTERPRET=None).stdout.splitlines()
    assert {line.split(",")[0] for line in done} == {"sm_80", "sm_90", "sm_100"}
