"""What is timed on a GPU, in bf16 beside cuBLAS. Each result is checked before it is timed."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from workbench import backends
from workbench._internals.torch import cusparselt_compress, cusparselt_product
from workbench.backends import rules
from workbench.backends.cuda.cutlass import CutlassBackend
from workbench.benchmarks.case import Case, Shape, Sizes, Unmeasured, compare, repeated, shape_name
from workbench.benchmarks.layers import layer_case
from workbench.benchmarks.patterns import Recipe, recipe_case
from workbench.benchmarks.steps import step_case
from workbench.native import cuda
from workbench.native.gpu import Gpu
from workbench.nn import SemiSparseActivationLinear, SemiSparseLinear
from workbench.patterns import make_mask
from workbench.training.runtime.hardware import PRECISIONS, GpuHardware

_OF_TENSOR_CORES = "forward", "layer", "activation", "patterns", "step", "graphs"
GROUPS = {
    "cutlass": ("pack", *_OF_TENSOR_CORES),
    "cusparselt": ("pack", *_OF_TENSOR_CORES),  # it has no pack kernel, and so no such row
    "triton": ("blocks",),
    "auto": ("auto",),
}
# The speed-ups that an H100 should show. A layer under wb.sparsify is timed with all its hooks.
H100_TARGETS = {"pack": 0.7, "forward": 1.35, "layer": 1.15, "step": 1.1, "auto": 0.9}
_RECIPES = {
    "patterns": {
        Recipe("2:4t", straight_through=True): 1.15,
        Recipe("2:4t", straight_through=True, mvue=True): 1.35,
    },
    "blocks": {Recipe("block:64x64", 0.9): 3.0},
}
SIZES = Sizes(13_008, ((4096, 1024), (1024, 4096)), width=1024, depth=4, context=271)
_PRECISION = "bf16"
_DTYPE = PRECISIONS[_PRECISION]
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
        packed = cusparselt_compress(weight)
        ours = functools.partial(cusparselt_product, packed, x.T, bias=bias, transpose_result=True)
    work = "product, packed beforehand"
    error = compare(work, [ours()], [dense()])
    graphs = [gpu.captured(repeated(own, _REPEATS)) for own in (dense, ours)]
    return Case(work, shape_name(shape), tokens, graphs[0], graphs[1], error, _REPEATS)


def cases(group: str, sizes: Sizes, gpu: Gpu, name: str) -> Iterator[Case]:
    hardware, target = GpuHardware(gpu, _PRECISION), H100_TARGETS.get(group)
    if group in ("step", "graphs"):
        case = step_case(sizes, name, hardware, graphs=group == "graphs")
        yield replace(case, h100_target=target)
    for shape in sizes.shapes:
        if group == "pack":
            if isinstance(backend := backends.resolve(name, gpu.device), CutlassBackend):
                yield replace(_pack(backend, shape, _DTYPE), h100_target=target)
                yield _pack(backend, shape, torch.float32)
        elif group == "forward":
            yield replace(_product(gpu, name, shape, sizes.tokens), h100_target=target)
        elif group in ("layer", "activation"):
            cls = SemiSparseLinear if group == "layer" else SemiSparseActivationLinear
            yield replace(layer_case(shape, sizes.tokens, name, hardware, cls), h100_target=target)
        for recipe, own in _RECIPES.get(group, {}).items():
            yield replace(recipe_case(recipe, shape, sizes.tokens, hardware, name), h100_target=own)


def experiment_cases(
    only: Sequence[str] | None = None, smaller: Sequence[str] = ()
) -> Iterator[Case | Unmeasured]:
    from workbench.benchmarks.experiments import shipped_against_dense  # which needs Hydra

    for case in shipped_against_dense(only, on_gpu=True, smaller=smaller):
        yield replace(case, h100_target=H100_TARGETS["auto"]) if isinstance(case, Case) else case
