"""Small models in which sparse layers sit among other operators."""

import torch
from torch import Tensor, nn

from workbench._errors import needing_extra


class Patches(nn.Module):
    """Unfold, a Linear on each patch, Fold, and a convolution."""

    def __init__(self, size: tuple[int, int], **window: tuple[int, int]) -> None:
        super().__init__()
        taps = window["kernel_size"][0] * window["kernel_size"][1]
        self.unfold, self.fold = nn.Unfold(**window), nn.Fold(size, **window)
        self.mix, self.conv = nn.Linear(4 * taps, 8 * taps), nn.Conv2d(8, 4, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(self.fold(self.mix(self.unfold(x).mT).mT))


class Scan(nn.Module):
    """A cumulative sum or product between two Linears."""

    def __init__(
        self, operator: str, dim: int, dtype: torch.dtype | None = None, out: bool = False
    ) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(12, 8), nn.Linear(8, 6)
        self.operator, self.dim, self.dtype, self.out = operator, dim, dtype, out

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        hidden, scan = 1 + self.first(x).tanh() / 4, getattr(torch, self.operator)
        if self.out:  # which autograd cannot follow
            scanned = torch.empty_like(hidden, dtype=self.dtype)
            scan(hidden.detach(), self.dim, dtype=self.dtype, out=scanned)
        else:
            scanned = scan(hidden, self.dim, dtype=self.dtype)
        return self.second(scanned.to(x.dtype) * hidden), scanned


class Spectrum(nn.Module):
    """Has a complex output."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(4, 8, 3)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        signal = self.conv(x)
        return {"signal": signal, "spectrum": torch.fft.rfft(signal.float())}


class Lookup(nn.Module):
    """Its embedding has a sparse gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.table, self.out = nn.Embedding(20, 8, sparse=True), nn.Linear(8, 12)

    def forward(self, indices: Tensor) -> Tensor:
        return self.out(self.table(indices))


def normalised() -> nn.Module:
    """Has buffers, and draws random numbers."""
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Dropout(0.25), nn.Conv2d(8, 4, 1)
    return nn.Sequential(*layers)


def conv1d(nf: int, nx: int) -> nn.Module:
    """Hugging Face's linear layer."""
    with needing_extra("transformers", "the case of Conv1D"):
        from transformers.pytorch_utils import Conv1D
    return Conv1D(nf, nx)
