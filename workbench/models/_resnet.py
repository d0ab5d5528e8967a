"""A residual network for small images, after He et al. 2016."""

from collections.abc import Sequence

from torch import Tensor, nn

from workbench._errors import require_int
from workbench.models._cnn import convolution
from workbench.models._widths import DEEPEST, require_widths


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = convolution(inputs, outputs, stride=stride)
        self.second = convolution(outputs, outputs)
        fits = stride == 1 and inputs == outputs
        self.shortcut = nn.Identity() if fits else convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    """A residual network for small images. The defaults give ResNet-20.

    Args:
        channels: The channels of an input image.
        classes: The number of outputs.
        widths: The channels of each stage. Each stage but the first halves the image.
        depth: The residual blocks in a stage.

    Example:
        >>> wb.models.ResNet(3, 10)(torch.randn(2, 3, 32, 32)).shape
        torch.Size([2, 10])
    """

    def __init__(
        self, channels: int, classes: int, widths: Sequence[int] = (16, 32, 64), depth: int = 3
    ) -> None:
        super().__init__()
        require_widths("widths", widths, least=1)
        require_int("depth", depth, most=DEEPEST)
        self.stem = convolution(channels, widths[0])
        self.stages = nn.Sequential()
        for index, width in enumerate(widths):
            first = Block(widths[index - 1], width, 2) if index else Block(width, width, 1)
            rest = (Block(width, width, 1) for _ in range(depth - 1))
            self.stages.append(nn.Sequential(first, *rest))
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        """x: (batch, channels, height, width). Returns logits: (batch, classes)."""
        return self.head(self.stages(self.stem(x).relu()).mean((2, 3)))
