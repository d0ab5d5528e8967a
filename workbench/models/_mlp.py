"""A ReLU network on flattened inputs."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from workbench._errors import require_number
from workbench.models._widths import require_widths


class MLP(nn.Module):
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
