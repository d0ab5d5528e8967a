"""Layers on a GPU back end, against dense products in float64. Small integers make them exact."""

import copy

import pytest
import torch
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.cuda.parity import assert_exact, expected, make_layer, outputs
from tests.oracles import greedy_mask, integers, magnitude_mask
from workbench.backends.cuda import choice
from workbench.nn import SemiSparseActivationLinear, SemiSparseLinear, semi_structured_sparsify

F16, B16 = torch.float16, torch.bfloat16
# (tokens, outputs, inputs)
SHAPES = [(1, 1, 4), (7, 10, 6), (16, 128, 128), (33, 100, 72), (264, 384, 256), (130, 257, 131)]


@pytest.mark.parametrize("dtype", [B16, F16], ids=str)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_semi_sparse_linear(site, shape, bias, dtype):
    layer, x, dy = make_layer(site, SemiSparseLinear, shape, dtype, bias)
    assert_exact(outputs(layer, x, dy), expected(layer, x, dy))
    assert len(site.products) == 2


def test_the_signed_rule(site):
    layer, x, dy = make_layer(site, SemiSparseLinear, SHAPES[3], algorithm="largest_values_greedy")
    mask = greedy_mask(layer.weight.float().cpu(), transposable=True)
    assert_exact(outputs(layer, x, dy), expected(layer, x, dy, weight_mask=mask))


@pytest.mark.parametrize(
    ("held", "dtype"), [(torch.float32, B16), (torch.float32, F16), (F16, B16)], ids=str
)
def test_autocast(site, held, dtype):
    layer, x, dy = make_layer(site, SemiSparseLinear, SHAPES[3], held)
    with site.autocast(dtype):
        y = layer(x)
    results = [y, *torch.autograd.grad(y, [x, *layer.parameters()], dy.to(dtype))]
    assert [t.dtype for t in results] == [dtype, held, held, held]
    assert_exact(results, expected(layer, x, dy))
    assert len(site.products) == 2


def test_real_numbers_are_summed_in_fp32(site):
    layer, x, dy = make_layer(site, SemiSparseLinear, (40, 130, 1024))
    for tensor in (*layer.parameters(), x, dy):
        tensor.data.normal_()
    for ours, wanted in zip(outputs(layer, x, dy)[:2], expected(layer, x, dy), strict=False):
        torch.testing.assert_close(
            ours.cpu().double(), wanted, rtol=2**-8, atol=1e-3
        )  # one rounding


VIEWS = {
    "one dimension": lambda t: t[0],
    "three dimensions": lambda t: t.view(4, 6, -1),
    "no tokens": lambda t: t[:0],
    "every other token": lambda t: t[::2],
    "transposed": lambda t: t.T.contiguous().T,
    "gaps between rows": lambda t: torch.cat([t, t], 1)[:, :128],
    "unaligned": lambda t: torch.cat([t[0, :1], t.flatten()])[1:].view_as(t),
    "expanded": lambda t: t[:1].expand_as(t),
    "every other feature": lambda t: t.repeat_interleave(2, 1)[:, ::2],
}


@pytest.mark.parametrize("view", VIEWS)
def test_inputs_and_gradients_of_any_layout(site, view):
    layer, x, dy = make_layer(site, SemiSparseLinear, (24, 128, 128))
    x, dy = VIEWS[view](x), VIEWS[view](dy)
    results = outputs(layer, x, dy)
    assert_exact(results, expected(layer, x, dy))
    assert results[0].is_contiguous()


def test_parameters_that_are_unaligned_views(site):
    layer, x, dy = make_layer(site, SemiSparseLinear, (8, 128, 128))
    for parameter in layer.parameters():
        flat = parameter.detach().flatten()
        parameter.data = torch.cat([flat[:1], flat])[1:].view_as(parameter)
    assert_exact(outputs(layer, x, dy), expected(layer, x, dy))


def second_derivative(layer, x):
    (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.sum(), [x, layer.bias])


def recomputed(layer, x):
    return torch.autograd.grad(checkpoint(layer, x, use_reentrant=False).sum(), x)


def changed_in_place(layer, x):
    return torch.autograd.grad(layer(x).relu_().sum(), x)


def inference(layer, x):
    with torch.inference_mode():
        return layer(x)


def per_sample(layer, x):
    return torch.vmap(torch.func.jacrev(layer))(x)


def exported(layer, x):
    return torch.export.export(layer, (x.detach(),)).module()(x.detach())


@pytest.mark.parametrize(
    "use", [second_derivative, recomputed, changed_in_place, inference, per_sample, exported]
)
def test_what_works_on_a_stock_linear(site, use):
    layer, x, _ = make_layer(site, SemiSparseLinear, (5, 8, 12))
    stock = copy.deepcopy(layer).to_dense()
    stock.weight.data *= magnitude_mask(stock.weight.float().cpu()).to(x.device)
    torch.testing.assert_close(use(layer, x), use(stock, x), rtol=0, atol=0)


@pytest.mark.parametrize("cls", [SemiSparseLinear, SemiSparseActivationLinear])
def test_compiled(site, cls):
    torch.compiler.reset()
    layer, x, dy = make_layer(site, cls, SHAPES[3])
    compiled = torch.compile(
        layer, fullgraph=True, backend="inductor" if x.is_cuda else "aot_eager"
    )
    for tokens in (33, 20):  # the second makes the size symbolic
        part = x[:tokens].detach().requires_grad_(), dy[:tokens]
        assert_exact(outputs(compiled, *part), expected(layer, *part))
    assert len(site.products) == 4


@pytest.mark.parametrize("rule", ["2:4", "2:4t", "largest_abs_values_greedy"])
def test_opcheck(site, rule):
    layer, x, _ = make_layer(site, SemiSparseLinear, (5, 6, 10))
    layer.weight.data *= magnitude_mask(layer.weight.float().cpu()).to(x.device)
    arguments = x, layer.weight, layer.bias, rule, site.backend, True
    verdicts = torch.library.opcheck(torch.ops.workbench.tensor_core_linear, arguments)
    assert set(verdicts.values()) == {"SUCCESS"}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_activation_as_the_sparse_operand(site, shape):
    layer, x, dy = make_layer(site, SemiSparseActivationLinear, shape)
    assert_exact(outputs(layer, x, dy), expected(layer, x, dy))
    assert len(site.products) == 2 and site.products[0][0] >= shape[0]


def test_semi_structured_sparsify(site):
    layer, x, dy = make_layer(site, SemiSparseActivationLinear, SHAPES[3])
    y = linear(semi_structured_sparsify(x, backend=site.backend), layer.weight, layer.bias)
    results = [y, *torch.autograd.grad(y, [x, *layer.parameters()], dy)]
    assert_exact(results, expected(layer, x, dy))
    assert len(site.products) == 2


def sparsified(site, pattern, dtype=B16, shape=(20, 136, 260)):
    """A stock layer under a held mask, after one step that leaves its weights as they were."""
    layer, x, dy = make_layer(site, None, shape, dtype)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    sparsifier = wb.sparsify(layer, optimizer, "ste", pattern, backend=site.backend)
    optimizer.step()
    return sparsifier, layer, x, dy


@pytest.mark.parametrize(
    ("pattern", "products"), [("2:4t", 2), ("2:4", 1), ("1:4t", 2), ("2:8", 1), ("4:8", 0)]
)
def test_a_held_mask(site, pattern, products):
    sparsifier, layer, x, dy = sparsified(site, pattern)
    assert wb.check_mask(layer.weight, pattern)
    assert_exact(outputs(layer, x, dy), expected(layer, x, dy))
    assert len(site.products) == products
    record = sparsifier.report()["weight"]
    assert record.backend == (site.backend if products else "masked")
    assert products or "need 2:4" in record.note


@pytest.mark.parametrize("how", ["in place", "load_state_dict", "deepcopy", "data, to evaluate"])
def test_a_weight_written_outside_its_mask_is_computed_with(site, how):
    _, layer, x, dy = sparsified(site, "2:4t")
    dense = integers(*layer.weight.shape, most=2).to(layer.weight)
    if how == "load_state_dict":
        layer.load_state_dict({"weight": dense}, strict=False)
    elif how == "in place":
        layer.weight.detach().copy_(dense)
    else:
        layer = copy.deepcopy(layer) if how == "deepcopy" else layer
        layer.weight.data.copy_(dense)
    with torch.no_grad():
        assert_exact([layer(x)], expected(layer, x, dy)[:1])
    if how != "data, to evaluate":
        assert_exact(outputs(layer, x, dy), expected(layer, x, dy))
        assert not site.products


@pytest.mark.parametrize("dtype", [B16, torch.float32], ids=str)
def test_a_write_that_the_host_cannot_see_is_caught_on_the_device(site, dtype):
    _, layer, x, dy = sparsified(site, "2:4t", dtype)
    layer.weight.data[130:134, 256:260] = 1
    with site.autocast(B16):
        y = layer(x)
    results, wanted = [y, *torch.autograd.grad(y, x, dy.to(B16))], expected(layer, x, dy)[:2]
    assert len(site.products) == 2
    if site.backend == "cusparselt":  # which cannot mend it, and so does not let it pass for right
        wanted[0][:, 130:134] = wanted[1][:, 256:260] = torch.nan
    assert_exact(results, wanted)


@pytest.mark.parametrize("method", ["magnitude", "ste", "sr_ste"])
@pytest.mark.parametrize("pattern", ["2:4", "2:4t"])
def test_training_matches_the_masked_back_end(site, method, pattern):
    """A loss that is linear in the output keeps every number a short binary fraction."""
    start, x, dy = make_layer(site, None, (16, 40, 72), torch.float32)
    method = wb.methods.SRSTE(decay=0.5) if method == "sr_ste" else method
    results = []
    for backend in (site.backend, "masked"):
        layer = copy.deepcopy(start)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.25)
        sparsifier = wb.sparsify(layer, optimizer, method, pattern, backend=backend)
        for _ in range(3):
            optimizer.zero_grad()
            with site.autocast(B16):
                y = layer(x)
            y.backward(dy.to(B16))
            optimizer.step()
        results.append([layer.weight, sparsifier.latent()["weight"], sparsifier.masks()["weight"]])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert len(site.products) >= 3


def test_fp32_runs_on_stock_torch_and_says_so(site):
    choice.for_device(site.gpu.device)._said.clear()
    sparsifier, layer, x, dy = sparsified(site, "2:4t", torch.float32, (3, 12, 20))
    with pytest.warns(wb.WorkbenchWarning, match="no torch.float32; use bf16 or fp16 autocast"):
        assert_exact(outputs(layer, x, dy), expected(layer, x, dy))
    record = sparsifier.report()["weight"]
    assert (record.backend, site.products) == ("masked", []) and "autocast" in record.note
    run_time = SemiSparseLinear.from_dense(
        make_layer(site, None, (3, 12, 20), torch.float32)[0], backend=site.backend
    )
    assert_exact(outputs(run_time, x, dy), expected(run_time, x, dy))
