"""What is timed. Each case checks our result against stock torch before it is timed."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from workbench import backends
from workbench._errors import BackendError
from workbench.backends import onednn
from workbench.models import GPT, MLP
from workbench.nn import SemiSparseActivationLinear, SemiSparseLinear
from workbench.nn._functional import sparse_linear
from workbench.nn._semi_sparse import RunTimeSparse
from workbench.nn._setup import Setup
from workbench.patterns import make_mask
from workbench.sparsity.schedules import Constant
from workbench.sparsity.sparsify import sparsify
from workbench.training.hardware import PRECISIONS, Hardware
from workbench.training.learner import Learner
from workbench.training.rivals import ONEDNN, Rival, other_rivals, speed_limit, stock_rival
from workbench.training.tasks import Classification, NextToken, Task

Work = Callable[[], object]
Shape = tuple[int, int]
CPU = Hardware(torch.device("cpu"), "fp32")
_ON_A_GPU = stock_rival("bf16", on_cpu=False)


@dataclass(frozen=True)
class Sizes:
    tokens: int = 2048
    shapes: tuple[Shape, ...] = ((3072, 768), (768, 3072), (1024, 1024))
    width: int = 512
    depth: int = 4
    context: int = 128
    served: int = 4096  # the side of the weight that is loaded packed
    update_every: int = 100  # RigL's interval, as in its paper
    precision: str = "fp32"  # on a CPU. In bf16 the weights stay fp32, under autocast

    @property
    def hardware(self) -> Hardware:
        return Hardware(CPU.device, self.precision)


@dataclass(frozen=True)
class Case:
    work: str
    shape: str
    tokens: int
    dense: Work  # on stock torch
    ours: Work
    error: float | None  # the largest difference from stock torch, relative to the largest value
    repeats: int = 1  # how many times one call does the work
    stock: Rival = _ON_A_GPU  # what `dense` is
    rivals: dict[Rival, Work] = field(default_factory=dict)  # the fastest in each precision counts
    limit: float | None = None  # the most that the pattern allows
    peers: dict[str, Work] = field(default_factory=dict)
    rounds: int = 0  # if set, the work differs from round to round, and the total times count


def compare(
    work: str, ours: list[Tensor], expected: list[Tensor], bf16_model: bool = False
) -> float:
    # Sums in two orders may round to neighbouring bf16 numbers. Through a model, that adds up.
    limit = 2**-5 if bf16_model else 2**-7 if ours[0].dtype == torch.bfloat16 else 1e-4
    pairs = [(a.float(), b.float()) for a, b in zip(ours, expected, strict=True)]
    errors = torch.stack([(a - b).abs().max() / b.abs().max().clamp(1e-30) for a, b in pairs])
    error = errors.max().item()
    if not error < limit:
        raise BackendError(f"{work}: our result differs from stock torch's by {error:.1e}.")
    return error


def repeated(work: Work, count: int) -> Work:
    def repeat() -> None:
        for _ in range(count):
            work()

    return repeat


def both_ways(layer: nn.Module, x: Tensor, dy: Tensor) -> list[Tensor]:
    """The output, and the gradients as training gets them."""
    leaves: list[Any] = [x, *layer.parameters()]
    for leaf in leaves:
        leaf.grad = None
    with torch.autocast("cpu", torch.bfloat16, enabled=x.dtype != leaves[1].dtype):
        y = layer(x)
    y.backward(dy)
    return [y.detach(), *(leaf.grad for leaf in leaves)]


def layer_work(layer: nn.Module, x: Tensor, dy: Tensor, precision: str) -> Work:
    x, dy = (tensor.detach().to(PRECISIONS[precision]) for tensor in (x, dy))
    return functools.partial(both_ways, layer, x.requires_grad_(), dy)


def with_rivals(
    case: Case, precision: str, model: nn.Module, work_of: Callable[[nn.Module, str], Work]
) -> Case:
    """Adds a CPU's other dense set-ups, by `work_of` a copy of the model and a precision."""
    copies = {rival: rival.copy_of(model) for rival in other_rivals(precision)}
    rivals = {r: work_of(own, r.precision) for r, own in copies.items() if own is not None}
    return replace(case, stock=stock_rival(precision), rivals=rivals)


def with_onednn(case: Case, work: Callable[[], Work]) -> Case:
    """For one product in fp32."""
    rivals = {Rival(ONEDNN, "fp32"): work()} if onednn.is_available() else {}
    return replace(case, stock=stock_rival("fp32"), rivals=rivals)


def _product(work: str, pattern: str, shape: Shape, tokens: int, packed_once: bool = False) -> Case:
    weight = torch.randn(shape)
    weight *= make_mask(weight.abs(), pattern)
    bias: Tensor | None = torch.randn(shape[0])
    if work == "input gradient":
        weight, bias = weight.T, None
    x = torch.randn(tokens, weight.shape[1])
    dense = functools.partial(nn.functional.linear, x, weight, bias)
    ours = functools.partial(sparse_linear, x, weight, bias, Setup("cpu"))
    if packed_once:
        kernels = backends.load_cpu().kernels
        ours = functools.partial(kernels.product, x, kernels.pack(weight), len(weight), bias)
    work = f"{pattern} {work}, {'packed beforehand' if packed_once else 'with packing'}"
    error = compare(work, [ours()], [dense()])
    case = Case(work, shape_name(shape), tokens, dense, ours, error, limit=speed_limit(0.5))
    return with_onednn(case, lambda: functools.partial(onednn.product, x, weight, bias))


def layer_case(
    shape: Shape,
    tokens: int,
    backend: str = "cpu",
    device: torch.device = CPU.device,
    dtype: torch.dtype = torch.float32,
    cls: type[RunTimeSparse] = SemiSparseLinear,
    precision: str | None = None,
) -> Case:
    """A CPU's has a `precision`, and a GPU's a `dtype`."""
    dense = nn.Linear(shape[1], shape[0], device=device, dtype=dtype)
    ours, masked = (cls.from_dense(dense, backend=name) for name in (backend, "masked"))
    x, dy = (torch.randn(tokens, size, device=device, dtype=dtype) for size in shape[::-1])
    x.requires_grad_()

    def work_of(layer: nn.Module, own: str | None) -> Any:
        return layer_work(layer, x, dy, own) if own else functools.partial(both_ways, layer, x, dy)

    works = [work_of(layer, precision) for layer in (dense, ours, masked)]
    work = f"{cls.__name__} forward + backward"
    error = compare(work, works[1](), works[2]())
    limit = speed_limit(0.5, whole_gradient=True)
    case = Case(work, shape_name(shape), tokens, works[0], works[1], error, limit=limit)
    return with_rivals(case, precision, dense, work_of) if precision else case


def shape_name(shape: Shape) -> str:
    return f"{shape[0]}x{shape[1]}"


def gpt_learner(
    sizes: Sizes, backend: str | None, hardware: Hardware = CPU, method: str = "sr_ste"
) -> Learner:
    """A GPT under 2:4t on `backend`, or with None a dense one that we never touch."""
    torch.manual_seed(0)
    model = GPT(256, sizes.context, sizes.width, sizes.depth, heads=max(1, sizes.width // 64))
    model.to(hardware.device)
    learner = _learner(model, NextToken(), hardware)
    if backend:
        sparsify(model, learner.optimizer, method, "2:4t", exclude="head", backend=backend)
    return learner


def _learner(model: nn.Module, task: Task, hardware: Hardware) -> Learner:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    return Learner(model, optimizer, task, None, hardware)


def gpt_batch(sizes: Sizes) -> tuple[Tensor, Tensor]:
    text = torch.randint(256, (max(1, sizes.tokens // sizes.context), sizes.context + 1))
    return text[:, :-1], text[:, 1:]


def gpt_name(sizes: Sizes) -> str:
    return f"GPT {sizes.width} wide, {sizes.depth} deep"


def step_case(sizes: Sizes, backend: str, hardware: Hardware, method: str = "sr_ste") -> Case:
    learners = [gpt_learner(sizes, b, hardware, method) for b in (None, backend, "masked")]
    work = f"training step, 2:4t with {'SR-STE' if method == 'sr_ste' else 'a fixed mask'}"
    case = _steps(work, gpt_name(sizes), learners, next(hardware.feed([gpt_batch(sizes)])))
    return replace(case, limit=speed_limit(0.5, whole_gradient=method == "sr_ste"))


def _rigl_case(sizes: Sizes) -> Case:
    """One whole interval is timed, with its update."""
    width, count = 2 * sizes.width, sizes.tokens // 2

    def learner(backend: str | None) -> Learner:
        torch.manual_seed(0)
        own = _learner(MLP(width, 10, hidden=[width] * 3), Classification(), sizes.hardware)
        if backend:
            schedule = Constant(refresh_every=sizes.update_every)
            mask = "unstructured", 0.9, schedule
            sparsify(own.model, own.optimizer, "rigl", *mask, exclude="head", backend=backend)
        return own

    batch = torch.randn(count, width), torch.randint(10, (count,))
    learners = [learner(backend) for backend in (None, "cpu", "masked")]
    case = _steps("training step, RigL at 90%", f"MLP 3 x {width}", learners, batch)
    return replace(case, rounds=sizes.update_every, limit=speed_limit(0.1))


def _steps(work: str, shape: str, learners: list[Learner], batch: tuple[Tensor, Tensor]) -> Case:
    def gradients(learner: Learner) -> list[Tensor]:
        learner.backward(batch)
        return [p.grad for p in learner.model.parameters() if p.grad is not None]

    dense, ours, masked = learners
    error = compare(work, gradients(ours), gradients(masked), ours.hardware.precision == "bf16")
    steps = [functools.partial(learner.step, batch) for learner in (dense, ours)]
    case = Case(work, shape, batch[1].numel(), steps[0], steps[1], error)

    def step_of(model: nn.Module, precision: str) -> Work:
        learner = _learner(model, dense.task, Hardware(CPU.device, precision))
        return functools.partial(learner.step, batch)

    hardware = ours.hardware
    return (
        case if hardware.runs_ahead else with_rivals(case, hardware.precision, dense.model, step_of)
    )


def cases(group: str, sizes: Sizes) -> Iterator[Case]:
    """Made one at a time, so that only one case's tensors are alive."""
    layer = functools.partial(layer_case, precision=sizes.precision)
    if group == "forward":
        yield from (
            _product("forward", "2:4t", shape, sizes.tokens, True) for shape in sizes.shapes
        )
        yield from (_product("forward", "2:4t", shape, sizes.tokens) for shape in sizes.shapes)
    elif group == "products":
        for work, pattern in (
            ("input gradient", "2:4t"),
            ("forward", "2:4"),
            ("input gradient", "2:4"),
        ):
            yield from (_product(work, pattern, shape, sizes.tokens) for shape in sizes.shapes)
    elif group == "layer":
        yield from (layer(shape, sizes.tokens) for shape in sizes.shapes)
    elif group == "activation":
        cls = SemiSparseActivationLinear
        yield from (layer(shape, sizes.tokens, cls=cls) for shape in sizes.shapes)
    elif group == "small":
        yield from (layer(*small) for small in (((16, 16), 1), ((512, 512), 64)))
    elif group == "step":
        for method in ("sr_ste", "magnitude"):
            yield step_case(sizes, "cpu", sizes.hardware, method)
        yield step_case(replace(sizes, width=sizes.width // 2), "cpu", sizes.hardware)
        yield _rigl_case(sizes)
