"""A ReLU network on flattened inputs."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from workbench._errors import require_number
from workbench.models._widths import require_widths


class MLP(nn.Module):
    """Linear layers with ReLUs between them. Each input is flattened first.

    Args:
        in_features: The number of values in one input.
        classes: The number of outputs.
        hidden: The width of each hidden layer.
        dropout: The probability of dropout after each hidden layer.

    Example:
        >>> wb.models.MLP(784, 10, hidden=[300, 100])(torch.randn(2, 28, 28)).shape
        torch.Size([2, 10])
    """

    def __init__(
        self, in_features: int, classes: int, hidden: Sequence[int] = (512, 512), dropout: float = 0
    ) -> None:
        super().__init__()
        require_widths("hidden", hidden)
        require_number("dropout", dropout, 0, 1)
        widths = [in_features, *hidden]
        self.hidden = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        """x: (batch, ...). Returns logits: (batch, classes)."""
        x = x.flatten(1)
        for layer in self.hidden:
            x = self.dropout(layer(x).relu())
        return self.head(x)
