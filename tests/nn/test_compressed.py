"""CompressedLinear, against a stock Linear with the same weights."""

import copy
import functools
import io

import pytest
import torch
from torch import nn

import workbench as wb
from workbench import backends
from workbench._internals.torch import TorchDispatchMode, tree_leaves
from workbench.nn import CompressedLinear
from workbench.nn.compressed import structure

PATTERNS = {"unstructured": 0.9, "fan_in": 0.8, "block:4x4": 0.75, "2:4": None, "2:8t": None}


class Largest(TorchDispatchMode):
    """The most entries that any real tensor had."""

    entries = 0

    def __enter__(self):
        backends.load_cpu()  # whose self-test, once in a process, has tensors of its own
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        real = (t for t in tree_leaves(result) if type(t) is torch.Tensor and not t.is_meta)
        sizes = [t.untyped_storage().nbytes() // t.itemsize for t in real if not t.is_sparse_csr]
        self.entries = max([self.entries, *sizes])
        return result


def with_small_integers(layer):
    with torch.no_grad():
        layer.weight.copy_(torch.randint(1, 4, layer.weight.shape) * (layer.weight != 0))
        layer.bias.copy_(torch.randint(-3, 4, layer.bias.shape))
    return layer


def passes(layer, x, dy):
    layer.zero_grad()
    y = layer(x := x.clone().requires_grad_())
    y.backward(dy.to(y.dtype))
    return y, x.grad, layer.bias.grad, layer.weight.grad


def assert_computes_as_dense(layer, tokens, run=None, **tolerance):
    dense, dtype = layer.to_dense(), layer.weight.dtype
    x, dy = (torch.randint(-2, 3, (*tokens, n)).to(dtype) for n in reversed(dense.weight.shape))
    *ours, dvalues = passes(layer if run is None else run, x, dy)
    *theirs, dweight = passes(dense, x, dy)
    kept = dweight[dense.weight != 0]
    expected = nn.functional.pad(kept, (0, len(dvalues) - len(kept)))
    torch.testing.assert_close([*ours, dvalues], [*theirs, expected], **tolerance)


@pytest.mark.parametrize("backend", ["cpu", "masked"])
@pytest.mark.parametrize(("pattern", "sparsity"), PATTERNS.items())
def test_its_products_are_exact_on_small_integers(pattern, sparsity, backend):
    for sizes in [(9, 5), (70, 131), (400, 66)]:
        layer = with_small_integers(CompressedLinear(*sizes, sparsity=sparsity, pattern=pattern))
        layer._backend = backend
        assert wb.check_mask(layer.to_dense().weight, pattern)
        for tokens in [(), (1,), (0,), (3, 5), (33,), (64,), (200,)]:
            assert_computes_as_dense(layer, tokens, rtol=0, atol=0)


@pytest.mark.parametrize("sizes", [(300, 200), (2000, 70), (70, 9000)])
def test_no_result_depends_on_the_threads(sizes, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    layer, results = CompressedLinear(*sizes, sparsity=0.9), []
    x, dy = (torch.randn(500, size) for size in sizes)
    for threads in (1, 2, 3, 4):
        torch.set_num_threads(threads)
        both = passes(layer, x, dy)
        results.append([*both, *torch.autograd.grad(layer(x), [*layer.parameters()], dy)])
        assert_computes_as_dense(with_small_integers(copy.deepcopy(layer)), (500,), rtol=0, atol=0)
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)


@pytest.mark.parametrize("frozen", ["x", "weight", "bias", "x weight", "x bias", "weight bias"])
@pytest.mark.parametrize("sparsity", [0.9, 0.999])  # which leaves most rows empty
def test_each_gradient_is_the_same_whichever_others_are_asked_for(frozen, sparsity):
    layer = with_small_integers(CompressedLinear(131, 70, sparsity=sparsity))
    x, dy = (torch.randint(-2, 3, (250, size)).float() for size in (131, 70))
    dense = layer.to_dense().weight.detach()
    expected = {"x": dy @ dense, "weight": (dy.T @ x)[dense != 0], "bias": dy.sum(0)}
    leaves = {"x": x, **dict(layer.named_parameters())}
    for name, leaf in leaves.items():
        leaf.requires_grad_(name not in frozen)
    layer(x).backward(dy)
    for name, leaf in leaves.items():
        assert leaf.grad is None if name in frozen else torch.equal(leaf.grad, expected[name])


@torch.no_grad()
def test_one_token_follows_a_mask_of_half_the_weights_into_and_out_of_2_4():
    layer, x = CompressedLinear(1100, 9, sparsity=0.5), torch.randint(-2, 3, (1100,)).float()
    for pattern, sparsity in [("2:4", None), ("2:4", None), ("fan_in", 0.5), ("2:4", None)]:
        other = with_small_integers(CompressedLinear(1100, 9, pattern=pattern, sparsity=sparsity))
        layer.load_state_dict(other.state_dict())
        assert torch.equal(layer(x), other.to_dense()(x))


@pytest.mark.parametrize("pattern", ["1:4", "2:8", "3:8", "4:16", "1:5"])
@torch.no_grad()
def test_one_token_where_the_columns_lie_close(pattern):
    for inputs in (64, 70, 1003):
        layer = with_small_integers(CompressedLinear(inputs, 40, pattern=pattern))
        x = torch.randint(-99, 100, (inputs,)).float()
        assert torch.equal(layer(x), layer.to_dense()(x))


@pytest.mark.parametrize("sizes", [(40_000, 7), (70_000, 7), (7, 70_000)])
def test_indices_of_each_width(sizes):
    layer = with_small_integers(CompressedLinear(*sizes, sparsity=0.99))
    twin = CompressedLinear(*sizes, sparsity=0.99)
    twin.load_state_dict(layer.state_dict())
    assert torch.equal(twin.to_dense().weight, layer.to_dense().weight)
    for tokens in [(1,), (70,)]:
        assert_computes_as_dense(twin, tokens, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_and_autocast(dtype):
    layer = with_small_integers(CompressedLinear(48, 40, sparsity=0.8))
    for tokens in [(1,), (20,)]:
        assert_computes_as_dense(copy.deepcopy(layer).to(dtype), tokens, rtol=0, atol=0)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            assert_computes_as_dense(layer, tokens, rtol=0, atol=0)


def test_compiled_exported_and_differentiated_twice():
    layer = with_small_integers(CompressedLinear(300, 30, sparsity=0.7, pattern="block:4x4"))
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_computes_as_dense(layer, (6,), compiled, rtol=0, atol=0)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert compiled(torch.ones(2, 300)).dtype == torch.bfloat16
    program = torch.export.export(layer, (x := torch.randn(6, 300),))
    assert "workbench" not in program.graph_module.code.replace(__file__, "")
    torch.testing.assert_close(program.module()(x), layer.to_dense()(x))

    small, x = CompressedLinear(5, 4, sparsity=0.5).double(), torch.randn(3, 5).double()

    def function(x, weight):
        return torch.func.functional_call(small, {"weight": weight}, x)

    inputs = x.requires_grad_(), small.weight.detach().requires_grad_()
    assert torch.autograd.gradgradcheck(function, inputs)
    torch.testing.assert_close(torch.func.jacrev(small)(x[0]), small.to_dense().weight)


def test_gradients_for_each_sample_and_an_ensemble_under_torch_func():
    layers = [CompressedLinear(7, 5, sparsity=0.6, pattern="block:2x2") for _ in range(3)]
    layer, x = layers[0], torch.randn(4, 7)
    assert layer._where.kept < len(layer.weight)  # so some entries are spare
    call = functools.partial(torch.func.functional_call, layer)
    gradient = torch.func.grad(lambda own, buffers, x: call((own, buffers), x).square().sum())
    tensors = dict(layer.named_parameters()), dict(layer.named_buffers())
    found = torch.func.vmap(gradient, (None, None, 0))(*tensors, x)["weight"]
    expected = [torch.autograd.grad(layer(own).square().sum(), layer.weight)[0] for own in x]
    torch.testing.assert_close(found, torch.stack(expected))

    outputs = torch.stack([own.to_dense()(x) for own in layers])
    together = torch.func.vmap(call, (0, None))(torch.func.stack_module_state(layers), x)
    torch.testing.assert_close(together, outputs)
    torch.testing.assert_close(call(layers[1].state_dict(), x), outputs[1])


@pytest.mark.parametrize("inputs", [8, 40_000, 70_000])
def test_a_functional_call_takes_stored_columns_and_never_narrows_others(inputs):
    layer, other = (CompressedLinear(inputs, 4, sparsity=0.5) for _ in range(2))
    state, x = other.state_dict(), torch.randn(2, inputs)
    assert torch.equal(torch.func.functional_call(layer, state, x), other(x))
    state["columns"] = state["columns"].long() + 2**32
    with pytest.raises(wb.InputError, match="do not match"):
        torch.func.functional_call(layer, state, x)


@pytest.mark.parametrize("backend", ["cpu", "masked"])
@pytest.mark.parametrize(("pattern", "sparsity"), PATTERNS.items())
def test_it_follows_a_mask_that_is_copied_through_data(pattern, sparsity, backend):
    layer, other = (
        with_small_integers(CompressedLinear(24, 16, sparsity=sparsity, pattern=pattern))
        for _ in range(2)
    )
    layer._backend = backend
    assert_computes_as_dense(layer, (3,), rtol=0, atol=0)
    for tensors in (nn.Module.parameters, nn.Module.buffers):
        for own, new in zip(tensors(layer), tensors(other), strict=True):
            own.data.copy_(new)
    assert_computes_as_dense(layer, (3,), rtol=0, atol=0)


@pytest.mark.parametrize("pattern", ["unstructured", "fan_in", "block:8x8"])
def test_a_layer_of_ten_billion_places_is_made_and_trained_at_the_size_of_what_it_keeps(pattern):
    with Largest() as largest:
        layer = CompressedLinear(100_000, 100_000, sparsity=0.99996, pattern=pattern)
        optimizer = torch.optim.AdamW(layer.parameters())
        y = layer(x := torch.randn(2, 100_000))
        y.square().sum().backward()
    assert len(layer.weight) == 400_000 and largest.entries <= 4 * 400_000
    where = layer._where
    indices = torch.stack([where.entry_rows(), where.entry_columns()]).long()
    matrix = torch.sparse_coo_tensor(
        indices, layer.weight.detach(), where.shape, check_invariants=True
    )
    torch.testing.assert_close(y, (matrix @ x.T).T + layer.bias)
    assert where.positions().max() > 2**33
    optimizer.step()
    assert optimizer.state[layer.weight]["exp_avg"].shape == (400_000,)


@pytest.mark.parametrize("sparsity", [0.5, 0.9, 0.99])
def test_its_outputs_start_at_the_scale_of_a_linears(sparsity):
    x, layer = torch.randn(64, 1000), CompressedLinear(1000, 1000, False, sparsity=sparsity)
    assert layer(x).std().item() == pytest.approx(3**-0.5, rel=0.03)
    used = (layer.to_dense().weight != 0).float()
    quarters = used.view(2, 500, 2, 500).mean((1, 3))
    torch.testing.assert_close(quarters, torch.full((2, 2), 1 - sparsity), rtol=0.08, atol=0)


def test_from_dense_keeps_the_non_zeros_the_largest_or_a_mask():
    linear = nn.Linear(16, 8)
    largest = wb.make_mask(linear.weight.abs(), "fan_in", 0.75)
    pruned = CompressedLinear.from_dense(linear, sparsity=0.75, pattern="fan_in").to_dense()
    assert torch.equal(pruned.weight, linear.weight * largest)
    assert torch.equal(pruned.bias, linear.bias)
    assert torch.equal(CompressedLinear.from_dense(pruned).weight, linear.weight[largest])
    assert CompressedLinear.from_dense(pruned, mask=~largest).weight.tolist() == [0] * 96
    with pytest.raises(wb.InputError, match="do not obey pattern 'block:4x4'"):
        CompressedLinear.from_dense(pruned, pattern="block:4x4")
    model = wb.sparsify(nn.Sequential(linear)).finalize({nn.Linear: CompressedLinear})
    assert torch.equal(model[0].to_dense().weight, linear.weight)


def test_it_survives_copies_pickles_the_meta_device_and_inference_mode():
    layer, x = CompressedLinear(20, 12, sparsity=0.7), torch.randn(3, 20)
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    with torch.device("meta"):
        assigned, blank = (CompressedLinear(20, 12, sparsity=0.7) for _ in range(2))
    assert blank(x.to("meta")).shape == (3, 12)
    assigned.load_state_dict(layer.state_dict(), assign=True)
    for other in (copy.deepcopy(layer), torch.load(file, weights_only=False), assigned):
        assert torch.equal(other(x), layer(x))
    with torch.inference_mode():
        frozen = CompressedLinear(20, 12, sparsity=0.7)
        frozen(x)
        frozen.load_state_dict(layer.state_dict())
        assert torch.equal(frozen(x), layer(x))
    blank.to_empty(device="cpu").reset_parameters()
    assert int(torch.count_nonzero(blank.to_dense().weight)) == 72


def test_the_transpose_is_made_once_for_each_mask():
    layer = with_small_integers(CompressedLinear(20, 12, sparsity=0.7))
    assert_computes_as_dense(layer, (3,))
    first = structure.checked(layer._where).transpose
    layer.columns.copy_(layer.columns.clone())  # as DDP does
    assert_computes_as_dense(layer, (3,))
    assert structure.checked(layer._where).transpose is first
    other = CompressedLinear(20, 12, sparsity=0.7)
    layer.columns.copy_(other.columns), layer.offsets.copy_(other.offsets)
    assert_computes_as_dense(layer, (3,))


@pytest.mark.parametrize(
    ("key", "place", "value", "said"),
    [
        ("columns", 3, 8, "column 8, which is out of range for 8 inputs"),
        ("columns", 0, -1, "column -1, which is out of range"),
        ("columns", 3, 2**16 + 7, "out of range"),
        ("columns", 5, 0, "in row 1, the column 0 is repeated"),
        ("columns", 2, 0, "in row 0, the column 0 is out of order"),
        ("offsets", 0, 1, "offsets are out of range"),
        ("offsets", 3, 2**32 + 12, "offsets are out of range"),
        ("offsets", 1, 9, "offsets are out of order"),
    ],
)
def test_bad_indices_are_refused_and_change_nothing(key, place, value, said):
    layer = CompressedLinear.from_dense(nn.Linear(8, 3), mask=torch.tensor([[1, 0] * 4] * 3))
    before, state = copy.deepcopy(layer.state_dict()), copy.deepcopy(layer.state_dict())
    state[key] = state[key].long()
    state[key][place], state["weight"][:] = value, 5
    with pytest.raises(wb.InputError, match=f"cannot load 0: .*{said}"):
        nn.Sequential(layer).load_state_dict({f"0.{name}": own for name, own in state.items()})
    torch.testing.assert_close(layer.state_dict(), before)
    if abs(value) < 100:
        layer.state_dict()[key][place] = value
        with pytest.raises(wb.InputError, match=said):
            layer(torch.ones(2, 8))


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: CompressedLinear(8, 8), "needs a sparsity"),
        (lambda: CompressedLinear(8, 8, sparsity=0.999), "would keep no weight"),
        (lambda: CompressedLinear(8, 8, sparsity=0.5, pattern="channel"), "use wb.shrink"),
        (lambda: CompressedLinear(0, 8, sparsity=0.5), "in_features"),
        (lambda: CompressedLinear(2**31, 8, sparsity=0.5), "in_features=2,147,483,648 is past"),
        (lambda: CompressedLinear(2**18, 2**18, sparsity=0.9), "6,871,947,674 weights.*32-bit"),
        (
            lambda: CompressedLinear(2**20, 2**20, sparsity=0.9999999).to_dense(),
            "4,398,046,511,104",
        ),
        (lambda: CompressedLinear(8, 8, sparsity=0.5)(torch.ones(2, 9)), "8 inputs was given 9"),
        (
            lambda: CompressedLinear(8, 8, sparsity=0.5)(torch.ones(8).double()),
            "given torch.float64",
        ),
        (
            lambda: CompressedLinear(8, 8, sparsity=0.5).load_state_dict(
                nn.Linear(8, 8).state_dict()
            ),
            "or use from_dense",
        ),
    ],
)
def test_what_cannot_work_is_refused(make, said):
    with pytest.raises(wb.InputError, match=said):
        make()


def test_a_layer_that_cannot_fit_is_refused_with_its_bytes(monkeypatch):
    monkeypatch.setattr("workbench.native.memory._available", lambda: 10**9)
    with pytest.raises(wb.InputError, match=r"would need 3,\d{3},\d{3},\d{3} bytes"):
        CompressedLinear(10**4, 10**5, sparsity=0.9)
