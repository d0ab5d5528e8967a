"""CPU kernels for torch's two cuSPARSELt operators, with the real ones' demands and blind spots.

As aten/src/ATen/native/sparse/cuda/cuSPARSELtOps.cpp does, they look at sizes and raw memory, and
at no stride but through `dense_B.is_contiguous()`.
"""

import contextlib

import torch


def _memory(tensor, *shape):
    assert tensor.data_ptr() % 16 == 0
    return tensor.as_strided(shape, torch.empty(shape, device="meta").stride())


def _compress(matrix):
    rows, columns = matrix.shape
    assert matrix.dtype in (torch.float16, torch.bfloat16) and rows % 16 == columns % 16 == 0
    groups = _memory(matrix, rows, columns // 4, 4)
    places = (groups == 0).byte().argsort(dim=-1, stable=True)[..., :2]  # a third is lost unsaid
    return torch.cat([groups.gather(-1, places), places.to(matrix.dtype)], 1).flatten(1)


def _multiply(compressed, dense, bias=None, alpha=None, out_dtype=None, transpose_result=False):
    (k, n), m = dense.shape, len(compressed)
    assert k % 8 == n % 8 == 0 and compressed.shape == (m, k) and compressed.dtype == dense.dtype
    assert alpha is None and out_dtype is None
    values, places = compressed.view(m, 2, k // 4, 2).unbind(1)
    sparse = torch.zeros(m, k // 4, 4).scatter(-1, places.long(), values.float()).flatten(1)
    with torch.autocast("cpu", enabled=False):
        y = (
            sparse
            @ (_memory(dense, k, n) if dense.is_contiguous() else _memory(dense, n, k).T).float()
        )
    if bias is not None:
        assert bias.dtype == dense.dtype and bias.shape == (m,)
        y += _memory(bias, m, 1)
    return (y.T if transpose_result else y).to(dense.dtype).contiguous()


@contextlib.contextmanager
def registered():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_cslt_compress", _compress, "CPU")
        library.impl("_cslt_sparse_mm", _multiply, "CPU")
        yield
