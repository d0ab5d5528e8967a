"""What is timed on a GPU, in bf16 beside cuBLAS. Each result is checked before it is timed."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from workbench import backends
from workbench.backends import rules
from workbench.backends.cuda.cutlass import CutlassBackend
from workbench.benchmarks.cases import (
    Case,
    Shape,
    Sizes,
    compare,
    layer_case,
    shape_name,
    step_case,
)
from workbench.native import cuda
from workbench.native.gpu import Gpu
from workbench.nn import SemiSparseActivationLinear, SemiSparseLinear
from workbench.patterns import make_mask
from workbench.training.hardware import GpuHardware

GROUPS = ("pack", "forward", "layer", "activation", "step")
SIZES = Sizes(13_008, ((4096, 1024), (1024, 4096)), width=1024, depth=4, context=271)
_DTYPE = torch.bfloat16
_REPEATS = 20  # in one graph, so that launching it does not count
_BEYOND_L2 = 200_000_000  # bytes


def _pack(backend: CutlassBackend, shape: Shape, dtype: torch.dtype) -> Case:
    """Beside a plain copy that moves as many bytes, so the ratio is the share of copy bandwidth.
    Both sides go round enough buffers that their inputs come from memory and not from L2."""
    kernels, device = backend.kernels, backend.gpu.device
    moved = shape[0] * shape[1] * dtype.itemsize + 2 * cuda.packed_bytes(*shape)
    count = min(2 * _REPEATS, _BEYOND_L2 // moved + 1)
    weights = torch.randn(count, *shape, device=device, dtype=dtype)
    transposed = [weights.new_empty(cuda.packed_bytes(*shape), dtype=torch.uint8) for _ in weights]
    halves = weights.new_zeros(2, count, moved // 2 // 16 * 16, dtype=torch.uint8)

    def pack() -> list[Tensor]:
        pairs = zip(weights, transposed, strict=True)
        return [kernels.pack(weight, cuda.BY_MAGNITUDE, _DTYPE, own) for weight, own in pairs]

    work, weight = f"prune and pack {dtype}, beside a copy".replace("torch.", ""), weights[0]
    pruned = (weight * make_mask(weight.abs(), "2:4t")).to(_DTYPE)
    decoded = [
        backend.product(torch.eye(w.shape[1], device=device, dtype=_DTYPE), packed, w, None)
        for packed, w in ((pack()[0], weight), (transposed[0], weight.T))
    ]
    error = compare(work, decoded, [pruned.T, pruned])
    copies = backend.gpu.captured(lambda: [to.copy_(own) for to, own in zip(*halves, strict=True)])
    return Case(work, shape_name(shape), 0, copies, backend.gpu.captured(pack), error, count)


def _product(gpu: Gpu, name: str, shape: Shape, tokens: int) -> Case:
    backend = backends.resolve(name, gpu.device)
    weight, x, bias = (
        torch.randn(size, device=gpu.device, dtype=_DTYPE)
        for size in (shape, (tokens, shape[1]), shape[:1])
    )
    weight = backend.pruned(weight, rules.PRUNED_TO)
    dense = functools.partial(nn.functional.linear, x, weight, bias)
    if isinstance(backend, CutlassBackend):
        packed = backend.kernels.pack(weight, cuda.NON_ZEROS, _DTYPE)
        ours = functools.partial(backend.product, x, packed, weight, bias)
    else:
        packed = torch._cslt_compress(weight)
        ours = functools.partial(torch._cslt_sparse_mm, packed, x.T, bias, transpose_result=True)
    work = "product, packed beforehand"
    error = compare(work, [ours()], [dense()])
    graphs = _repeated(gpu, dense), _repeated(gpu, ours)
    return Case(work, shape_name(shape), tokens, *graphs, error, _REPEATS)


def _repeated(gpu: Gpu, work: Callable[[], Tensor]) -> Callable[[], object]:
    def repeat() -> None:
        for _ in range(_REPEATS):
            work()

    return gpu.captured(repeat)


def cases(group: str, sizes: Sizes, gpu: Gpu, name: str) -> Iterator[Case]:
    backend = backends.resolve(name, gpu.device)
    for shape in sizes.shapes:
        if group == "pack" and isinstance(backend, CutlassBackend):
            yield from (_pack(backend, shape, dtype) for dtype in (_DTYPE, torch.float32))
        elif group == "forward":
            yield _product(gpu, name, shape, sizes.tokens)
        elif group in ("layer", "activation"):
            cls = SemiSparseLinear if group == "layer" else SemiSparseActivationLinear
            yield layer_case(shape, sizes.tokens, name, gpu.device, _DTYPE, cls)
    if group == "step":
        yield step_case(sizes, name, GpuHardware(gpu, "bf16"))
