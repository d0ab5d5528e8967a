"""Serialised products, and layers that keep to a memory budget."""

import math
import pickle
import random
import re

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import workbench as wb
from tests.nn.convolutions import as_integers, assert_like_stock, random_convolution
from tests.oracles import integers, train
from tests.processes import TINY
from workbench.native import memory
from workbench.nn import SemiSparseActivationLinear, SemiSparseLinear, serialized_matmul

MODES = ["input_channels", "reducing_dim", "output_channels"]
SHAPES = [
    ((7, 5), (5, 11)),
    ((2, 3, 7, 5), (5, 11)),
    ((7, 5), (3, 5, 11)),
    ((2, 1, 7, 5), (3, 5, 11)),
    ((5,), (2, 5, 11)),
    ((2, 7, 5), (5,)),
    ((5,), (5,)),
    ((0, 5), (5, 3)),
    ((4, 0), (0, 3)),
]


@pytest.mark.parametrize("factor", [1, 3, 100])
@pytest.mark.parametrize("mode", [*MODES, "disabled"])
def test_it_is_matmul(mode, factor):
    for shapes in SHAPES:
        operands = [integers(*shape).requires_grad_() for shape in shapes]
        ours, stock = serialized_matmul(*operands, mode, factor), torch.matmul(*operands)
        dy = integers(*stock.shape)
        results = [(y, torch.autograd.grad(y.mul_(2), operands, dy)) for y in (ours, stock)]
        torch.testing.assert_close(*results, atol=0, rtol=0)


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default:
            self.sizes.append((*args[0].shape, args[1].shape[1]))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(("mode", "axis"), list(zip(MODES, range(3), strict=True)))
def test_the_slices_are_those_asked_for_in_both_passes(mode, axis):
    sizes = [10, 20, 31]
    lhs, rhs = torch.ones(10, 20, requires_grad=True), torch.ones(20, 31, requires_grad=True)
    with Products() as seen:
        serialized_matmul(lhs, rhs, mode, 3).sum().backward()
    parts = [size[axis] for size in seen.sizes[:3]]
    assert sum(parts) == sizes[axis] and max(parts) - min(parts) <= 1
    assert len(seen.sizes) == 9 and all(sizes[axis] not in size for size in seen.sizes)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_derivatives_of_any_order(mode, dtype):
    operands = [torch.randn(s, dtype=dtype, requires_grad=True) for s in ((2, 3, 4), (4, 3))]

    def product(lhs, rhs):
        return serialized_matmul(lhs, rhs, mode, 2)

    assert torch.autograd.gradcheck(product, operands, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, operands, fast_mode=True)
    torch.testing.assert_close(torch.vmap(product, (0, None))(*operands), product(*operands))


@pytest.mark.parametrize("mode", MODES)
def test_compiled_and_under_autocast(mode):
    operands = [integers(*shape).requires_grad_() for shape in SHAPES[1]]
    torch.compiler.reset()
    compiled = torch.compile(serialized_matmul, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu"):
        ours, stock = compiled(*operands, mode, 2, True), torch.matmul(*operands)
    results = [(y, torch.autograd.grad(y.sum(), operands)) for y in (ours, stock)]
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize(("dtype", "stuck"), [(torch.bfloat16, 256), (torch.float16, 2048)])
def test_keep_precision(dtype, stuck):
    """In 16 bits, adding 1 to `stuck` changes nothing."""
    lhs = torch.tensor([[stuck] + [1] * 16], dtype=dtype)
    rhs = torch.ones(17, 1, dtype=dtype)
    sums = [serialized_matmul(lhs, rhs, "reducing_dim", 17, keep) for keep in (False, True)]
    assert [(y.dtype, y.item()) for y in sums] == [(dtype, stuck), (dtype, stuck + 16)]
    for keep, expected in ((False, stuck), (True, stuck + 16)):
        weight = torch.ones(1, 1, dtype=dtype, requires_grad=True)
        serialized_matmul(lhs.T, weight, "input_channels", 17, keep).sum().backward()
        assert weight.grad.item() == expected


@pytest.mark.parametrize("backend", ["masked", "cpu"])
@pytest.mark.parametrize(("keep", "expected"), [(False, 256), (True, 264)])
def test_keep_precision_in_a_layer(backend, keep, expected):
    layer, x = nn.Linear(36, 4, bias=False).bfloat16(), torch.zeros(36, dtype=torch.bfloat16)
    layer.weight.data.fill_(1)
    x[::4], x[0] = 1, 256
    options = {"mode": "reducing_dim", "factor": 9, "keep_precision": keep}
    wb.sparsify(layer, backend=backend, serialization=options)
    assert layer(x).tolist() == [expected] * 4


@pytest.mark.parametrize(
    ("lhs", "rhs"),
    [
        (torch.ones(2, 3), torch.ones(4, 2)),
        (torch.ones(2, 2, 3), torch.ones(3, 3, 2)),
        (torch.ones(2, 3), torch.ones(3, 2).double()),
        (torch.ones(()), torch.ones(1)),
        (torch.ones(2, 3), [1, 2, 3]),
    ],
)
def test_bad_operands_raise_what_matmul_does(lhs, rhs):
    with pytest.raises(Exception) as stock:
        torch.matmul(lhs, rhs)
    with pytest.raises(stock.type, match=re.escape(str(stock.value))):
        serialized_matmul(lhs, rhs, "reducing_dim", 2, keep_precision=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "reducing_dim", "factor": 0}, "factor must be a whole number of at least 1"),
        ({"mode": "disabled", "factor": 1.5}, "at least 1, not 1.5"),
        ({"mode": "reducing", "factor": 2}, "Did you mean 'reducing_dim'"),
        ({"mode": "disabled", "factor": 1, "keep_precision": "no"}, "true or false"),
    ],
)
def test_bad_options(options, message):
    for call in (
        lambda: serialized_matmul(torch.ones(2, 2), torch.ones(2, 2), **options),
        lambda: SemiSparseLinear(4, 4, **options),
        lambda: wb.sparsify(nn.Linear(4, 4), serialization=options),
    ):
        with pytest.raises(wb.InputError, match=message):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"memory_budget": bad}, "at least 1 byte")
            for bad in (0, -5, 0.0, "lots", "200%", True)
        ),
        ({"memory_budget": math.nan}, "at least 1 byte"),
        ({"memory_budget": {"wieght": 99}}, "Did you mean 'weight'"),
        ({"serialization": {"fator": 2}}, "Did you mean 'factor'"),
        ({"serialization": "reducing_dim"}, "must be a mapping"),
        ({"serialization": {"factor": 2}}, "factor=2 needs a mode"),
    ],
)
def test_bad_settings_leave_the_model_alone(options, message):
    layer = nn.Linear(4, 4)
    with pytest.raises(wb.InputError, match=message):
        wb.sparsify(layer, **options)
    assert type(layer) is nn.Linear and layer.weight.all()


@pytest.mark.parametrize("backend", ["masked", "cpu"])
@pytest.mark.parametrize("mode", MODES)
def test_any_convolution_in_slices(mode, backend):
    rng = random.Random(mode)
    for _ in range(25):
        layer, x = random_convolution(rng)
        options = {"serialization": {"mode": mode, "factor": rng.choice([1, 2, 7])}}
        assert_like_stock(
            layer, x, backend=backend, pattern="unstructured", sparsity=0.5, **options
        )


@pytest.mark.parametrize("cls", [SemiSparseLinear, SemiSparseActivationLinear])
@pytest.mark.parametrize("mode", MODES)
def test_run_time_layers_in_slices(cls, mode, products):
    stock, x = as_integers(nn.Linear(24, 12)), integers(12, 24).requires_grad_()
    whole = cls.from_dense(stock, backend="masked")
    sliced = pickle.loads(pickle.dumps(cls.from_dense(stock, backend="cpu", mode=mode, factor=3)))
    y = sliced(x)
    assert len(products) == 3 and f"3 slices (3 {mode})" in repr(sliced)
    results = [
        (out, torch.autograd.grad(out.square().sum(), [x, *layer.parameters()]))
        for layer, out in ((sliced, y), (whole, whole(x)))
    ]
    torch.testing.assert_close(*results, atol=0, rtol=0)


def least_budget(make, x, **options):
    layer = make()
    wb.sparsify(layer, memory_budget=1, **options)
    with pytest.raises(wb.InputError, match="too little for one slice") as refusal:
        layer(x)
    return int(re.search(r"would do is (\d+) bytes", str(refusal.value))[1])


@pytest.mark.parametrize("backend", ["masked", "cpu"])
def test_the_least_budget_named_is_the_least_that_does(backend):
    def make():
        return as_integers(nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"))

    x = integers(2, 8, 5, 60)
    least = least_budget(make, x, backend=backend)
    assert "slices" in assert_like_stock(make(), x, backend=backend, memory_budget=least).plan
    with pytest.raises(wb.InputError, match=f"would do is {least} bytes"):
        assert_like_stock(make(), x, backend=backend, memory_budget=least - 1)


def most_allocated(work):
    """The most bytes that torch's allocator had handed out at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    return int(sizes.cumsum(0).max())


@pytest.mark.parametrize("backend", ["masked", "cpu"])
@pytest.mark.parametrize(
    ("make", "shape", "dtype"),
    [
        (lambda: nn.Conv2d(16, 16, 3, padding=1), (1, 16, 200, 160), torch.float32),
        (
            lambda: nn.Conv2d(16, 16, 3, 1, 1, padding_mode="circular"),
            (6, 16, 70, 70),
            torch.float32,
        ),
        (lambda: nn.ConvTranspose2d(16, 16, 4, 2), (2, 16, 70, 70), torch.float32),
        (lambda: nn.Linear(900, 900), (4, 900), torch.bfloat16),
    ],
)
def test_what_is_allocated_stays_within_the_budget(make, shape, dtype, backend, threads):
    threads(1)
    budget, scratch = 1_500_000, {}
    x = torch.randn(shape, dtype=dtype)
    x = (x.to(memory_format=torch.channels_last) if x.ndim == 4 else x).requires_grad_()
    for given in (None, budget):
        layer = make().to(dtype)
        wb.sparsify(layer, backend=backend, memory_budget=given)
        dy = torch.randn_like(layer(x))
        leaves = [x, layer.weight]
        peak = most_allocated(lambda f=layer, t=leaves, dy=dy: torch.autograd.grad(f(x), t, dy))
        scratch[given] = peak - dy.nbytes - x.nbytes - layer.weight.nbytes
    assert scratch[budget] <= budget
    assert backend == "masked" or scratch[None] > budget


def test_each_layer_has_its_own_budget_and_the_report_shows_the_plan():
    layers = [nn.Conv2d(3, 8, 3), *(nn.Conv2d(8, 8, 3) for _ in range(3)), nn.GRU(8, 8)]
    model, x = nn.Sequential(*layers), torch.randn(4, 3, 40, 40)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sparsifier = wb.sparsify(
        model,
        optimizer,
        exclude="0",
        schedule={"warmup": 5},
        memory_budget={"*": "1 MB", "2": "1 GiB", "3": None},
        serialization={"2": {"mode": "output_channels", "factor": 2}},
    )
    assert sparsifier.report()["1.weight"].plan == "slices planned for each input"
    train(model[:4], optimizer, 1, x)
    plans = [record.plan for record in sparsifier.report().values()]
    assert re.fullmatch(r"\d+ slices \(\d+ input_channels\) for a 4x3x40x40 .* of 1 MB", plans[0])
    assert plans[1].endswith("of 1 MB") and plans[1] in repr(sparsifier.report())
    assert plans[2].startswith("2 slices (2 output_channels)") and plans[2].endswith("of 1.1 GB")
    assert plans[3:5] == [None, "not sliced: no kernel for GRU"]
    assert b"workbench" not in pickle.dumps(sparsifier.finalize())


@pytest.mark.parametrize("share", [0.25, "25%"])
def test_a_proportion_is_of_the_memory_that_a_container_has_left(share, tmp_path, monkeypatch):
    for name, text in (("max", 9e6), ("current", 6e6), ("stat", "anon 5\ninactive_file 1000000")):
        (tmp_path / f"memory.{name}").write_text(f"{text}".removesuffix(".0"))
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    layer = nn.Conv2d(8, 8, 3)
    sparsifier = wb.sparsify(layer, memory_budget=share)
    layer(torch.randn(4, 8, 40, 40))
    (tmp_path / "memory.current").write_text("8999999")  # the plan does not follow
    layer(torch.randn(4, 8, 40, 40))
    assert sparsifier.report()["weight"].plan.endswith("of 1 MB")


def test_in_a_config():
    sliced = "serialization={mode:reducing_dim,factor:2}"
    run, plain = wb.train(*TINY, sliced, "memory_budget=64MB"), wb.train(*TINY)
    plan = run.summary["layers"]["blocks.0.mlp.up.weight"]["plan"]
    assert plan.startswith("2 slices (2 reducing_dim)") and plan.endswith("of 64 MB")
    losses = [own.summary["metrics"]["eval/loss"] for own in (run, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
