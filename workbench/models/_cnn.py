"""A plain stack of 3x3 convolutions, after VGG (Simonyan & Zisserman 2015), with BatchNorm."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from workbench.models._widths import require_widths


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    """With its BatchNorm, which makes a bias needless."""
    layer = nn.Sequential()
    layer.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    layer.norm = nn.BatchNorm2d(outputs)
    return layer


class CNN(nn.Module):
    """A stack of 3x3 convolutions with BatchNorm, and a linear head.

    Args:
        channels: The channels of an input image.
        classes: The number of outputs.
        widths: The channels of each convolution. The image is halved before each but the first.

    Example:
        >>> wb.models.CNN(3, 10)(torch.randn(2, 3, 32, 32)).shape
        torch.Size([2, 10])
    """

    def __init__(self, channels: int, classes: int, widths: Sequence[int] = (32, 64, 128)) -> None:
        super().__init__()
        require_widths("widths", widths, least=1)
        self.stem = convolution(channels, widths[0])
        self.stages = nn.ModuleList(convolution(a, b) for a, b in pairwise(widths))
        self.pool = nn.MaxPool2d(2, ceil_mode=True)
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        """x: (batch, channels, height, width). Returns logits: (batch, classes)."""
        x = self.stem(x).relu()
        for stage in self.stages:
            x = stage(self.pool(x)).relu()
        return self.head(x.mean((2, 3)))
