"""MVUE, 2:4 activations and weights packed once, on tensor cores."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import workbench as wb
from tests.nn.convolutions import as_integers
from tests.oracles import integers
from workbench import backends
from workbench.backends.mvue import draws_for, estimate_rows, hashed_draws
from workbench.native.cuda import CudaKernels
from workbench.nn.modules.relu2 import expect_sparse_input, squared_relu

F16, B16 = torch.float16, torch.bfloat16


@pytest.mark.parametrize("dtype", [F16, B16], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (8, 16), (37, 101), (1030, 24)], ids=str)
def test_the_estimate_is_torchs_bit_for_bit(site, shape, dtype):
    dy, draws = torch.randn(shape).to(dtype), torch.rand(-(-shape[0] // 4), shape[1])
    device = site.gpu.device
    ours = backends.resolve(site.backend, device).estimate(dy.to(device), draws.to(device))
    assert torch.equal(ours.cpu(), estimate_rows(dy, draws))


@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: nn.Linear(24, 12), (22, 24)), (lambda: nn.Conv2d(12, 8, 2, groups=2), (2, 12, 4, 5))],
)
def test_the_estimated_weight_gradient_is_a_sparse_product(site, make, shape, monkeypatch):
    gradient = CudaKernels.gradient
    monkeypatch.setattr(CudaKernels, "gradient", lambda *a: site.products.append(0) or gradient(*a))
    layer = as_integers(make(), most=1).to(site.gpu.device, F16)
    stock, optimizer = copy.deepcopy(layer).float(), torch.optim.SGD(layer.parameters())
    method = wb.methods.STE(mvue=True)
    sparsifier = wb.sparsify(layer, optimizer, method, "2:4t", backend=site.backend)
    x = integers(*shape, most=1).to(site.gpu.device, F16)
    y = layer(x)
    dy, seed = integers(*y.shape, most=1).to(y), sparsifier._layers["weight"].backward.seed
    site.products.clear()
    y.backward(dy)
    assert len(site.products) == getattr(layer, "groups", 1)
    rows = dy.movedim(1, -1).flatten(0, -2)
    estimate = estimate_rows(rows, draws_for(rows, seed)).view(dy.movedim(1, -1).shape)
    stock(x.float()).backward(estimate.movedim(-1, 1).float())
    assert torch.equal(layer.weight.grad.float(), stock.weight.grad)


def split_mix(seed, index):
    """The top 24 bits of that output of SplitMix64, in Python's own integers."""
    state = (seed * 0xD1342543DE82EF95 + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return (state ^ state >> 31) >> 40


@pytest.mark.parametrize("seed", [0, 7, 2**32 + 1, -3])
def test_a_gpus_draws_are_split_mixs(seed):
    assert split_mix(0, 0) == 0xE220A8397B1DCDAF >> 40  # the generator's known first output
    wanted = [
        [(split_mix(seed, 2 * g) + split_mix(seed, 2 * f + 1)) % 2**24 / 2**24 for f in range(2, 7)]
        for g in range(3)
    ]
    assert hashed_draws(torch.empty(9, 5), torch.tensor(seed), 2).tolist() == wanted


def test_a_gpus_draws_are_uniform_and_uncorrelated_within_a_call_and_with_the_next():
    draws = torch.stack([hashed_draws(torch.empty(8, 3), torch.tensor(s)) for s in range(4001)])
    pairs = torch.cat([draws[:-1], draws[1:]], 1).flatten(1)
    quarters = nn.functional.one_hot((pairs * 4).long(), 4).flatten(1).float()
    together = (quarters.T @ quarters / len(pairs)).view(12, 4, 12, 4).transpose(1, 2)
    assert (together[~torch.eye(12, dtype=torch.bool)] - 1 / 16).abs().max() < 0.02


def with_mvue(site, backend=None, shape=(40, 24)):
    torch.manual_seed(0)
    layer = as_integers(nn.Linear(*shape), most=1).to(site.gpu.device)
    optimizer, method = torch.optim.SGD(layer.parameters(), lr=0), wb.methods.STE(mvue=True)
    sparsifier = wb.sparsify(layer, optimizer, method, "2:4t", backend=backend or site.backend)
    optimizer.step()
    return layer, optimizer, lambda: sparsifier._layers["weight"].backward.seed


@pytest.mark.parametrize("compiled", [False, True])
def test_mvue_under_autocast_is_the_masked_back_ends(site, compiled):
    x, dy = site.put(integers(37, 40, most=1), integers(37, 24, most=1))
    results = []
    for backend in (site.backend, "masked"):
        layer, optimizer, _ = with_mvue(site, backend)
        torch.compiler.reset()
        forward = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
        for _ in range(2):
            with site.autocast(B16):
                y = forward(x)
            results.append([y, *torch.autograd.grad(y, [x, layer.weight], dy.detach().to(B16))])
            optimizer.step()
    torch.testing.assert_close(results[:2], results[2:], rtol=0, atol=0)
    assert not torch.equal(results[0][2], results[1][2])


def test_the_seed_keeps_its_address_and_a_captured_step_does_not_reset_it(site, monkeypatch):
    layer, optimizer, seed = with_mvue(site)
    counter, first = seed(), int(seed())
    optimizer.step()
    assert seed() is counter and counter.device == layer.weight.device and int(counter) != first
    counter.fill_(5)
    monkeypatch.setattr(site.gpu, "capturing", lambda: True)
    optimizer.step()
    assert seed() is counter and int(counter) == 5


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if not operator.is_view and "empty" not in str(operator):
            self.names.append(str(operator))
        return operator(*arguments, **(options or {}))


def test_the_drawn_gradient_never_reads_the_seed_on_the_host_and_cutlass_copies_nothing(site):
    backend = backends.resolve(site.backend, site.gpu.device)
    tokens = 130 if site.gpu.capability >= (9, 0) else 128
    dy, x = (integers(tokens, n, most=1).to(site.gpu.device, B16) for n in (128, 40))
    seed = torch.tensor(3, device=site.gpu.device)
    with Operators() as seen:
        ours = backend.drawn_gradient(dy, x, seed, 0)
    assert "aten._local_scalar_dense.default" not in seen.names
    assert site.backend != "cutlass" or seen.names == []
    assert torch.equal(
        ours.float(), estimate_rows(dy, hashed_draws(dy, seed)).float().T @ x.float()
    )


@pytest.mark.parametrize("overflow", [torch.inf, torch.nan])
@pytest.mark.parametrize("place", range(4))
def test_an_overflow_reaches_the_weight_gradient(site, overflow, place):
    dy, x = torch.ones(4, 64).to(site.gpu.device, F16), torch.ones(4, 8).to(site.gpu.device, F16)
    dy[place, 1:] = overflow
    seed = torch.tensor(0, device=site.gpu.device)
    gradient = backends.resolve(site.backend, site.gpu.device).drawn_gradient(dy, x, seed, 0)
    assert gradient[0].tolist() == [4] * 8 and not gradient[1:].isfinite().any()


def test_mvue_under_autocast_does_not_wait_to_check_the_weight(site, monkeypatch):
    layer, _, _ = with_mvue(site)
    (x,) = site.put(integers(8, 40, most=1))
    monkeypatch.setattr(torch.Tensor, "any", lambda *_: pytest.fail("it waits for the GPU"))
    with site.autocast(B16):
        layer(x).sum().backward()
    assert len(site.products) >= 2


@pytest.mark.filterwarnings("ignore:not using back end")  # the activation chooses by `auto`
def test_a_2_of_4_activation_is_the_sparse_operand(site):
    layer = as_integers(nn.Linear(32, 16), most=1).to(site.gpu.device, F16)
    stock, x = copy.deepcopy(layer).float(), integers(24, 32, most=2).to(layer.weight)
    expect_sparse_input(layer)
    sparsifier = wb.sparsify(layer, method="dense", backend=site.backend)
    hidden = squared_relu(x, keep_2_of_4=True)
    site.products.clear()
    assert torch.equal(layer(hidden).float(), stock(hidden.float())) and len(site.products) == 1
    assert "2:4 input is the sparse operand" in sparsifier.report()["weight"].note


@pytest.mark.parametrize(
    ("make", "shape"), [(lambda: nn.Linear(40, 24), (40,)), (lambda: nn.Conv1d(8, 8, 3), (8, 9))]
)
def test_a_packed_file_is_served(site, make, shape, monkeypatch):
    stock = wb.sparsify(as_integers(make(), most=1).half(), backend="masked").finalize()
    wb.save_packed(stock, "model.safetensors")
    ours = wb.load_packed("model.safetensors", make().to(site.gpu.device, F16), site.backend)
    backend, packings = backends.resolve(site.backend, site.gpu.device), []
    pack = backend.packed_once
    monkeypatch.setattr(backend, "packed_once", lambda weight: packings.append(1) or pack(weight))
    site.products.clear()
    for batch in (1, 9):
        x = integers(batch, *shape, most=1)
        assert torch.equal(ours(x.to(ours.weight)).cpu().float(), stock.float()(x))
    assert (len(packings), len(site.products)) == (1, 2)


@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: nn.Linear(32, 16), (64, 32)), (lambda: nn.Conv1d(16, 16, 3), (2, 16, 9))],
)
def test_a_resumed_run_keeps_what_auto_chose(pretend, make, shape):
    state = None
    for times in ([3, 2], [2, 3]):
        gpu, layer = pretend("sm_100", compiler=False), make().to(B16)
        sparsifier, gpu.times = wb.sparsify(layer, pattern="2:4t"), lambda works, t=times: t
        if state is not None:
            sparsifier.load_state_dict(state)
        layer(torch.randn(shape, dtype=B16))
        assert (sparsifier.report()["weight"].backend, gpu.timings) == ("cusparselt", state is None)
        torch.save(sparsifier.state_dict(), "state.pt")
        state = torch.load("state.pt", weights_only=True)
