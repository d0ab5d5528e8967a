"""Compares named tensors, within what rounding can explain."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench._errors import WorkbenchError

Named = dict[str, Tensor | None]


class ParityError(WorkbenchError, AssertionError):
    """A back end and stock torch disagree. The message names the tensor and its worst element.

    Example:
        >>> from workbench import parity
        >>> issubclass(parity.ParityError, AssertionError)  # so it fails a test as `assert` would
        True
    """


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol + rtol * scale`. The scale is the largest magnitude in its
    tensor, since a sum's error follows from the size of its terms and not from its own."""

    rtol: float
    atol: float = 0.0


def rounding(dtype: torch.dtype, reduction: int, products: int = 1) -> float:
    """For `products` in a row, each summed in fp32 or wider over `reduction` terms and then
    rounded to `dtype`. Independent errors grow as the square root of their number."""
    summed = min(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps) * math.sqrt(reduction)
    return 2 * (torch.finfo(dtype).eps + summed) * math.sqrt(products)


def compare(
    where: str, ours: Named, stock: Named, tolerance: Tolerance, scales: Mapping[str, float]
) -> float:
    """The worst error, as a share of what is allowed. `scales` stand in for some tensors' own."""
    if odd := sorted(ours.keys() ^ stock.keys()):
        raise ParityError(f"{where}: only one side has {odd[0]}.")
    shares = [0.0]
    for name, expected in stock.items():
        found = ours[name]
        if (kind := _kind(found)) != _kind(expected):
            raise ParityError(f"{where}: {name} is {kind}, and stock torch has {_kind(expected)}.")
        if found is None or expected is None:
            continue
        found, expected = found.detach().cpu(), expected.detach().cpu()
        if expected.layout != torch.strided:
            found, expected = found.to_sparse_coo().coalesce(), expected.to_sparse_coo().coalesce()
            key = f"{name} (its indices)"
            compare(where, {key: found.indices()}, {key: expected.indices()}, tolerance, {})
            found, expected = found.values(), expected.values()
        shares.append(_worst(f"{where}: {name}", found, expected, tolerance, scales.get(name)))
    return max(shares)


def magnitude(tensor: Tensor) -> float:
    """Of the largest finite element."""
    is_dense = tensor.layout == torch.strided
    values = tensor if is_dense else tensor.to_sparse_coo().coalesce().values()
    return float(values.detach().abs().nan_to_num(0, 0, 0).max()) if values.numel() else 0.0


def _kind(tensor: Tensor | None) -> str:
    if tensor is None:
        return "none"
    layout = "" if tensor.layout == torch.strided else "sparse "
    return f"a {layout}{tensor.dtype} tensor of shape {tuple(tensor.shape)}"


def _worst(
    what: str, found: Tensor, expected: Tensor, tolerance: Tolerance, scale: float | None
) -> float:
    same = (found == expected) | (found.isnan() & expected.isnan())
    if same.all():
        return 0.0
    allowed = 0.0
    if expected.is_floating_point() or expected.is_complex():
        scale = magnitude(expected) if scale is None else scale
        allowed = tolerance.atol + tolerance.rtol * scale
    wide = torch.complex128 if expected.is_complex() else torch.float64
    errors = (found.to(wide) - expected.to(wide)).abs().nan_to_num(math.inf, math.inf)
    errors = errors.masked_fill(same, -1)
    place = tuple(map(int, torch.unravel_index(errors.argmax(), errors.shape)))
    if allowed and errors[place] <= allowed:
        return float(errors[place]) / allowed
    raise ParityError(
        f"{what} differs at {place}: {found[place].item()!r} here, and {expected[place].item()!r} "
        f"on stock torch. That is the worst of {int((errors > allowed).sum())} in "
        f"{errors.numel()} elements that are off by more than {allowed:.3g}."
    )
