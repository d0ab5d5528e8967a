"""What is timed. Each case checks our result against stock torch before it is timed."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from workbench import backends
from workbench._errors import BackendError
from workbench.models import GPT, MLP
from workbench.nn import SemiSparseActivationLinear, SemiSparseLinear
from workbench.nn._functional import sparse_linear
from workbench.nn._semi_sparse import RunTimeSparse
from workbench.nn._setup import Setup
from workbench.patterns import make_mask
from workbench.sparsity.schedules import Constant
from workbench.sparsity.sparsify import sparsify
from workbench.training.hardware import Hardware
from workbench.training.learner import Learner
from workbench.training.tasks import Classification, NextToken

Work = Callable[[], object]
Shape = tuple[int, int]
CPU = Hardware(torch.device("cpu"), "fp32")


@dataclass(frozen=True)
class Sizes:
    tokens: int = 2048
    shapes: tuple[Shape, ...] = ((3072, 768), (768, 3072), (1024, 1024))
    width: int = 512
    depth: int = 4
    context: int = 128
    served: int = 4096  # the side of the weight that is loaded packed
    update_every: int = 100  # RigL's interval, as in its paper


@dataclass(frozen=True)
class Case:
    work: str
    shape: str
    tokens: int
    dense: Work
    ours: Work
    error: float | None  # the largest difference from stock torch, relative to the largest value
    repeats: int = 1  # how many times one call does the work
    other_dense: tuple[Work, ...] = ()  # the fastest of these and `dense` counts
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
    (y := layer(x)).backward(dy)
    return [y.detach(), *(leaf.grad for leaf in leaves)]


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
    return Case(work, shape_name(shape), tokens, dense, ours, compare(work, [ours()], [dense()]))


def layer_case(
    shape: Shape,
    tokens: int,
    backend: str = "cpu",
    device: torch.device = CPU.device,
    dtype: torch.dtype = torch.float32,
    cls: type[RunTimeSparse] = SemiSparseLinear,
) -> Case:
    dense = nn.Linear(shape[1], shape[0], device=device, dtype=dtype)
    ours, masked = (cls.from_dense(dense, backend=name) for name in (backend, "masked"))
    x, dy = (torch.randn(tokens, size, device=device, dtype=dtype) for size in shape[::-1])
    x.requires_grad_()

    works = [functools.partial(both_ways, layer, x, dy) for layer in (dense, ours, masked)]
    work = f"{cls.__name__} forward + backward"
    error = compare(work, works[1](), works[2]())
    return Case(work, shape_name(shape), tokens, works[0], works[1], error)


def shape_name(shape: Shape) -> str:
    return f"{shape[0]}x{shape[1]}"


def gpt_learner(
    sizes: Sizes, backend: str | None, hardware: Hardware = CPU, method: str = "sr_ste"
) -> Learner:
    """A GPT under 2:4t on `backend`, or with None a dense one that we never touch."""
    torch.manual_seed(0)
    model = GPT(256, sizes.context, sizes.width, sizes.depth, heads=max(1, sizes.width // 64))
    model.to(hardware.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    if backend:
        sparsify(model, optimizer, method, "2:4t", exclude="head", backend=backend)
    return Learner(model, optimizer, NextToken(), None, hardware)


def gpt_batch(sizes: Sizes) -> tuple[Tensor, Tensor]:
    text = torch.randint(256, (max(1, sizes.tokens // sizes.context), sizes.context + 1))
    return text[:, :-1], text[:, 1:]


def gpt_name(sizes: Sizes) -> str:
    return f"GPT {sizes.width} wide, {sizes.depth} deep"


def step_case(sizes: Sizes, backend: str, hardware: Hardware, method: str = "sr_ste") -> Case:
    learners = [gpt_learner(sizes, b, hardware, method) for b in (None, backend, "masked")]
    work = f"training step, 2:4t with {'SR-STE' if method == 'sr_ste' else 'a fixed mask'}"
    return _steps(work, gpt_name(sizes), learners, next(hardware.feed([gpt_batch(sizes)])))


def _rigl_case(sizes: Sizes) -> Case:
    """One whole interval is timed, with its update."""
    width, count = 2 * sizes.width, sizes.tokens // 2

    def learner(backend: str | None) -> Learner:
        torch.manual_seed(0)
        model = MLP(width, 10, hidden=[width] * 3)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        if backend:
            schedule = Constant(refresh_every=sizes.update_every)
            mask = "unstructured", 0.9, schedule
            sparsify(model, optimizer, "rigl", *mask, exclude="head", backend=backend)
        return Learner(model, optimizer, Classification(), None, CPU)

    batch = torch.randn(count, width), torch.randint(10, (count,))
    learners = [learner(backend) for backend in (None, "cpu", "masked")]
    case = _steps("training step, RigL at 90%", f"MLP 3 x {width}", learners, batch)
    return replace(case, rounds=sizes.update_every)


def _steps(work: str, shape: str, learners: list[Learner], batch: tuple[Tensor, Tensor]) -> Case:
    def gradients(learner: Learner) -> list[Tensor]:
        learner.backward(batch)
        return [p.grad for p in learner.model.parameters() if p.grad is not None]

    dense, ours, masked = learners
    error = compare(work, gradients(ours), gradients(masked), ours.hardware.precision == "bf16")
    steps = [functools.partial(learner.step, batch) for learner in (dense, ours)]
    return Case(work, shape, batch[1].numel(), steps[0], steps[1], error)


def cases(group: str, sizes: Sizes) -> Iterator[Case]:
    """Made one at a time, so that only one case's tensors are alive."""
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
        yield from (layer_case(shape, sizes.tokens) for shape in sizes.shapes)
    elif group == "activation":
        cls = SemiSparseActivationLinear
        yield from (layer_case(shape, sizes.tokens, cls=cls) for shape in sizes.shapes)
    elif group == "small":
        yield from (layer_case(*small) for small in (((16, 16), 1), ((512, 512), 64)))
    elif group == "step":
        yield from (step_case(sizes, "cpu", CPU, method) for method in ("sr_ste", "magnitude"))
        yield _rigl_case(sizes)
