"""The three products of a compressed matrix: on our CPU kernels, or on torch's sparse ones.

x: (tokens, columns) and dy: (tokens, rows), of one dtype, and not empty. Sums are in fp32 or more.
"""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from workbench import backends
from workbench.backends.cpu import CpuBackend
from workbench.backends.masked import MaskedBackend
from workbench.native.compressed import CompressedKernels
from workbench.nn.compressed.structure import Structure, as_bytes, checked, index_bytes, rechecked
from workbench.nn.modes import without_autocast

ON_TORCH = "torch.sparse"
_HOST = torch.device("cpu")


def kernels_for(values: Tensor, backend: str) -> CompressedKernels | None:
    if not values.is_cpu or values.dtype == torch.float64:
        return None
    own = backends.resolve(backend, _HOST)
    return own.kernels.compressed if isinstance(own, CpuBackend) else None


def dense_backend(like: Tensor, backend: str) -> MaskedBackend:
    """For making and ranking the gradient of every entry."""
    return backends.resolve(backend, _HOST) if kernels_for(like, backend) else backends.MASKED


def product(
    x: Tensor, values: Tensor, bias: Tensor | None, where: Structure, backend: str
) -> Tensor:
    derived = checked(where)
    if kernels := kernels_for(values, backend):
        if derived.quarters is None and x.shape[0] == 1:
            derived.quarters = kernels.quarters(*where)
        return kernels.product(x, *where[:2], values, bias, derived.quarters)
    with without_autocast(x.device):
        wide = torch.promote_types(values.dtype, torch.float32)
        y = (_matrix(where, values.to(wide)) @ x.to(wide).T).T
        return (y if bias is None else y + bias).to(x.dtype).contiguous()


class Gradients(NamedTuple):
    dx: Tensor | None = None
    dvalues: Tensor | None = None
    dbias: Tensor | None = None


def gradients(
    dy: Tensor,
    x: Tensor | None,
    values: Tensor,
    where: Structure,
    backend: str,
    of_input: bool,
    of_bias: bool,
) -> Gradients:
    """The values' is made if x is given. The bias's is made only where it comes for nothing."""
    kernels = kernels_for(values, backend)
    if kernels:
        if of_input:
            listed, places = _transpose(where, kernels)
        else:
            checked(where)
            listed, places = where, None
        dx, dvalues, dbias = kernels.gradients(
            dy, x, *listed[:2], places, values, where.columns, of_input, of_bias
        )
        return Gradients(
            dx,
            None if dvalues is None else dvalues.to(values.dtype),
            None if dbias is None else dbias.to(dy.dtype),
        )
    turned, places = _transpose(where, kernels)
    dx = product(dy, values[places], None, turned, backend) if of_input else None
    if x is None:
        return Gradients(dx)
    with without_autocast(x.device):
        wide, dvalues = torch.promote_types(values.dtype, torch.float32), torch.zeros_like(values)
        sampled = torch.sparse.sampled_addmm(
            _matrix(where, dvalues.to(wide)), dy.to(wide).T, x.to(wide)
        )
        dvalues[: where.kept] = sampled.values()
    return Gradients(dx, dvalues)


def by_gathering(
    x: Tensor, values: Tensor, bias: Tensor | None, rows: Tensor, columns: Tensor, outputs: int
) -> Tensor:
    """In operators that anything can differentiate or export. It takes tokens x entries numbers."""
    terms = x.index_select(1, columns) * values[: rows.shape[0]].to(x.dtype)
    y = x.new_zeros(x.shape[0], outputs).scatter_add(1, rows.expand_as(terms), terms)
    return y if bias is None else y + bias.to(x.dtype)


def _transpose(where: Structure, kernels: CompressedKernels | None) -> tuple[Structure, Tensor]:
    derived, (rows, columns) = rechecked(where), where.shape
    if derived.transpose is None and kernels:
        *turned, places = kernels.transpose(*where, index_bytes(rows))
        derived.transpose = Structure(turned[0], turned[1], rows), places
    elif derived.transpose is None:
        ordered, places = where.entry_columns().sort(stable=True)
        starts = torch.arange(columns + 1, device=ordered.device, dtype=torch.int32)
        offsets = torch.searchsorted(ordered, starts, out_int32=True)
        indices = as_bytes(where.entry_rows()[places], rows)
        derived.transpose = Structure(offsets, indices, rows), places.int()
    return derived.transpose


def _matrix(where: Structure, values: Tensor) -> Tensor:
    parts = where.offsets, where.entry_columns(), values[: where.kept]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return torch.sparse_csr_tensor(*parts, where.shape, check_invariants=False)
