"""The class that `wb.sparsify` gives a Linear whose weight already holds its zeros."""

from torch import Tensor, nn

from workbench.nn import _reclass
from workbench.nn._functional import sparse_linear


class SparseLinear(nn.Linear):
    """Computes what `nn.Linear` would with the same weight, and skips the zeros."""

    _stock_class = nn.Linear
    _sparse_backend: str
    _sparse_rule: str

    def forward(self, input: Tensor) -> Tensor:
        return sparse_linear(input, self.weight, self.bias, self._sparse_backend, self._sparse_rule)


def accelerate(module: nn.Module, backend: str, rule: str) -> None:
    _reclass.specialise(module, SparseLinear)
    vars(module).update(_sparse_backend=backend, _sparse_rule=rule)


def decelerate(module: nn.Module) -> None:
    if isinstance(module, SparseLinear):
        _reclass.restore(module)
        del module._sparse_backend, module._sparse_rule
