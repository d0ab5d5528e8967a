"""The class that `wb.sparsify` gives a Linear whose weight already holds its zeros."""

from torch import Tensor, nn

from workbench.nn import _reclass
from workbench.nn._ops import sparse_linear


class SparseLinear(nn.Linear):
    """Computes what `nn.Linear` would with the same weight, and skips the zeros."""

    _stock_class = nn.Linear
    _sparse_backend: str

    def forward(self, input: Tensor) -> Tensor:
        return sparse_linear(input, self.weight, self.bias, self._sparse_backend)


def accelerate(module: nn.Module, backend: str) -> None:
    _reclass.specialise(module, SparseLinear)
    vars(module)["_sparse_backend"] = backend


def decelerate(module: nn.Module) -> None:
    if isinstance(module, SparseLinear):
        _reclass.restore(module)
        del module._sparse_backend
