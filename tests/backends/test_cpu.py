"""The native kernels against stock torch and brute force. Small integers make results exact."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import workbench as wb
from tests.oracles import greedy_mask, integers
from tests.processes import python
from workbench import backends
from workbench.backends.layer_kernels import STOCK
from workbench.backends.masked import Pruning
from workbench.backends.triton import step_trials
from workbench.native.conv_shape import ConvShape
from workbench.nn.ops.config import LayerConfig
from workbench.nn.ops.layer import sparse_linear
from workbench.patterns import NM


@pytest.fixture(scope="module")
def cpu():
    return backends.load_cpu()


def linear(x, weight, bias):
    return sparse_linear(x, weight, bias, LayerConfig("cpu"))


def sparse_integers(rows, columns, pattern):
    weight = integers(rows, columns)
    if isinstance(pattern, float):
        return weight * (torch.rand(rows, columns) < pattern)
    return weight * wb.make_mask(torch.rand(rows, columns), pattern)


def random_sizes(count):
    rng = random.Random(0)
    return [tuple(rng.randint(1, most) for most in (210, 300, 600)) for _ in range(count)]


EDGES = [(0, 8, 8), (1, 1, 1), (5, 0, 4), (5, 4, 0), (1, 64, 64), (97, 1541, 3), (96, 3, 1030)]


@pytest.mark.parametrize("pattern", ["2:4t", "2:4", "1:4", 0.0, 0.7, 1.0])
def test_products_of_any_size_and_any_mask(cpu, pattern):
    for tokens, rows, columns in EDGES + random_sizes(12):
        weight, bias = sparse_integers(rows, columns, pattern), integers(rows)
        x, dy = integers(tokens, columns), integers(tokens, rows)
        assert torch.equal(linear(x, weight, bias), x @ weight.T + bias)
        assert torch.equal(linear(dy, weight.T, None), dy @ weight)


@pytest.mark.parametrize(("tokens", "pattern"), [(1001, "2:4t"), (1001, 0.05), (5301, 0.05)])
def test_an_output_large_enough_to_bypass_the_caches_or_to_take_large_pages(tokens, pattern):
    x, weight, bias = integers(tokens, 40), sparse_integers(1600, 40, pattern), integers(1600)
    assert torch.equal(linear(x, weight, bias), x @ weight.T + bias)


def test_any_strides(cpu):
    def layouts(matrix):
        rows, columns = matrix.shape
        for spread in (torch.zeros(rows, columns + 7)[:, 3:-4], torch.zeros(columns, rows).T):
            yield spread.copy_(matrix)
        yield torch.zeros(2 * rows, 3 * columns)[::2, ::3].copy_(matrix)
        yield matrix[:1].expand_as(matrix)
        yield matrix[:, :1].expand_as(matrix)

    bias = integers(74)[::2]
    for x in layouts(integers(21, 130)):
        for weight in layouts(sparse_integers(37, 130, "2:4t")):
            assert torch.equal(linear(x, weight, bias), x @ weight.T + bias)


def test_no_bit_depends_on_the_thread_count(cpu, threads):
    weight, x = cpu.pruned(torch.randn(520, 300), NM(2, 4, True)), torch.randn(200, 300)
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append(linear(x, weight, None))
    assert all(torch.equal(result, results[0]) for result in results)
    torch.testing.assert_close(results[0], x @ weight.T, atol=1e-4, rtol=1e-5)


def test_it_starts_as_many_threads_as_torch_is_told_to():
    script = """
import os, torch
from workbench import backends
torch.set_num_threads(1)
kernels = backends.load_cpu().kernels
x, weight = torch.ones(512, 512), torch.ones(512, 512)
for count in (1, 3):
    torch.set_num_threads(count)
    before = len(os.listdir("/proc/self/task"))
    kernels.product(x, kernels.pack(weight), 512, None)
    print(len(os.listdir("/proc/self/task")) - before)
"""
    assert python("-c", script).stdout.split() == ["0", "2"]


def test_calls_from_several_python_threads(cpu):
    jobs = [(integers(150, 200), sparse_integers(90, 200, "2:4t")) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda job: linear(*job, None), jobs))
    assert all(torch.equal(y, x @ w.T) for y, (x, w) in zip(results, jobs, strict=True))


def test_nan_in_one_token_stays_in_that_token(cpu):
    weight, x = sparse_integers(16, 16, "2:4t"), integers(40, 16)
    x[7] = math.nan
    assert linear(x, weight, None).isnan().any(1).nonzero().tolist() == [[7]]
    clean = integers(3, 16)  # nor does it linger in scratch space
    assert torch.equal(linear(clean, weight, None), clean @ weight.T)


def test_nan_in_a_weight_reaches_its_output(cpu):
    weight = sparse_integers(16, 16, "2:4t")
    weight[5, 2] = math.nan
    assert linear(torch.ones(3, 16), weight, None).isnan().any(0).nonzero().tolist() == [[5]]


def awkward(rows, columns):
    values = torch.tensor([0.0, -0.0, 1, -1, 1e-42, math.inf, -math.inf, math.nan, -math.nan])
    return values[torch.randint(len(values), (rows, columns))]


@pytest.mark.parametrize("by_sign", [False, True])
@pytest.mark.parametrize("transposable", [False, True])
@pytest.mark.parametrize("make", [torch.randn, integers, awkward, torch.zeros])
def test_selection_is_the_greedy_rule(cpu, make, transposable, by_sign):
    pattern = NM(2, 4, transposable)
    for shape in [(1, 1), (3, 6), (4, 64), (10, 131), (70, 260)]:
        weight = make(*shape)
        expected = greedy_mask(weight if by_sign else weight.abs(), transposable=transposable)
        for backend in (cpu, backends.MASKED):
            assert torch.equal(backend.choose(weight, pattern, by_sign), expected)
            torch.testing.assert_close(
                backend.pruned(weight, pattern, by_sign),
                torch.where(expected, weight, 0),
                atol=0,
                rtol=0,
                equal_nan=True,
            )


@pytest.mark.parametrize("transposable", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 8, 13), (1, 3, 3, 6, 9), (3, 1, 1, 4)])
def test_a_convolutions_matrices_are_each_selected_natively(cpu, monkeypatch, shape, transposable):
    stack = integers(*shape[::-1]).permute(*reversed(range(len(shape))))
    expected = [greedy_mask(own.abs(), transposable=transposable) for own in stack.flatten(0, -3)]
    monkeypatch.delattr(NM, "choose")
    assert torch.equal(cpu.choose(stack, NM(2, 4, transposable)), torch.stack(expected).view(shape))


@pytest.mark.parametrize("make", [torch.randn, integers, awkward])
def test_the_native_soft_threshold_is_torchs(cpu, make):
    for weight in (make(3, 4), make(64, 301).T, make(5, 6)):
        mask = torch.rand(weight.shape) < 0.5
        ours, plain = (own.soft_threshold(weight, mask, NM(2, 4)) for own in (cpu, backends.MASKED))
        torch.testing.assert_close(ours, plain, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(5, 7), (301, 517)])
def test_the_passes_around_a_step(cpu, shape):
    dense, grad = torch.randn(shape), integers(*shape)
    weight, latent, mask = dense.clone(), torch.empty(shape), torch.empty(shape, dtype=torch.bool)
    cpu.prune_([Pruning(weight, mask, weight, latent)], NM(2, 4, True))
    assert torch.equal(mask, wb.make_mask(dense.abs(), "2:4t"))
    assert torch.equal(weight, dense * mask) and torch.equal(latent, dense)

    expected = grad + 0.5 * dense * ~mask
    cpu.restore_(weight, latent, mask, grad, 0.5)
    assert torch.equal(weight, dense) and torch.equal(grad, expected)

    cpu.apply_mask_(weight, ~mask, latent.zero_())
    assert torch.equal(weight, dense * ~mask) and torch.equal(latent, dense)


@pytest.mark.parametrize("pattern", [NM(2, 4), NM(2, 4, True)], ids=str)
def test_those_passes_give_the_bits_of_plain_torch(cpu, pattern):
    start = torch.randn(2, 70, 516)
    both = (step_trials.results(own, *start.clone(), pattern) for own in (cpu, backends.MASKED))
    for (part, ours), (_, plain) in zip(*both, strict=True):
        torch.testing.assert_close(ours, plain, atol=0, rtol=1e-5 * (part == "the statistics"))


MASKS = ["2:4t", "2:4", "1:4", "4:2:8", 0.0, 0.05, 0.7, 1.0]


@pytest.mark.parametrize("pattern", MASKS)
def test_the_weight_gradient_inside_any_mask(cpu, pattern):
    for tokens, rows, columns in [(1, 1, 1), (97, 530, 70), (3, 5, 1030), *random_sizes(5)]:
        mask = sparse_integers(rows, columns, pattern) != 0
        dy, x = integers(tokens, rows), integers(tokens, columns)
        dbias = torch.empty(rows)
        assert torch.equal(cpu.kernels.weight_gradient(dy, x, mask, dbias), dy.T @ x * mask)
        assert torch.equal(dbias, dy.sum(0))
    assert torch.equal(cpu.kernels.weight_gradient(dy, x, None), dy.T @ x)


@pytest.mark.parametrize("pattern", MASKS)
def test_one_token_on_a_weight_packed_once(cpu, pattern):
    for _, rows, columns in [(1, 1, 1), (1, 3, 1030), (1, 2, 70_000), *random_sizes(5)]:
        weight, bias, x = (
            sparse_integers(rows, columns, pattern),
            integers(rows),
            integers(1, columns),
        )
        y = cpu.layer_kernels.fixed(weight, False)(ConvShape(1, 1, columns, rows), x, bias)
        assert torch.equal(y, x @ weight.T + bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("pattern", ["2:4t", 0.1])
def test_sixteen_bits_are_rounded_once_and_never_copied(cpu, dtype, pattern):
    weight, x, dy = sparse_integers(77, 301, pattern), 9 * integers(45, 301), integers(45, 77)
    wanted = [t.to(dtype) for t in (x @ weight.T, dy @ weight, dy.T @ x, x[:1] @ weight.T)]
    weight, x, dy = (t.to(dtype) for t in (weight, x, dy))
    p, products = ConvShape(45, 1, 301, 77), cpu.layer_kernels
    with torch.profiler.profile() as profile:
        results = [products.forward(p, x, weight, None), products.back(p, dy, weight, None)]
    assert "aten::copy_" not in {event.name for event in profile.events()}
    results.append(products.weight_gradient(p, dy, x, None))
    results.append(products.fixed(weight, False)(p._replace(batch=1), x[:1], None))
    torch.testing.assert_close(results, wanted, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_native_estimate_is_torchs_bit_for_bit(cpu, dtype):
    for dy in (torch.randn(37, 101), integers(400, 64, most=2), torch.randn(8, 9) * 1e-30):
        dy, draws = dy.to(dtype), torch.rand(-(-len(dy) // 4), dy.shape[1])
        assert torch.equal(cpu.layer_kernels.estimate(dy, draws), STOCK.estimate(dy, draws))
    for bad in (math.inf, math.nan):
        for place in range(4):
            dy = torch.ones(4, 1, dtype=dtype).index_fill(0, torch.tensor(place), bad)
            assert not cpu.layer_kernels.estimate(dy, torch.rand(1, 1)).isfinite().all()


@pytest.mark.parametrize("size", [1, 255, 257, 5000])
def test_the_native_rank_is_a_stable_sorts(cpu, size):
    odd = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-42, -1e-42, 1.0])
    for scores in (torch.randn(size), odd[torch.randint(9, (size,))], 1 + integers(size) * 2**-22):
        among = torch.rand(size) < 0.7
        order = [i for i in scores.argsort(descending=True, stable=True).tolist() if among[i]]
        for count in {0, len(order) // 3, len(order) * 7 // 8, len(order)}:
            for backend in (cpu, backends.MASKED):
                chosen = backend.top(scores, count, among).nonzero().flatten()
                assert chosen.tolist() == sorted(order[:count])


def test_an_estimate_that_is_packed_in_several_bands(cpu):
    dy, x, seed = integers(8200, 300).sign(), integers(8200, 3), torch.tensor(5)
    gradient = cpu.layer_kernels.drawn_gradient(ConvShape(8200, 1, 3, 300), dy, x, seed)
    assert torch.equal(gradient, STOCK.estimated(dy, seed).T @ x)
