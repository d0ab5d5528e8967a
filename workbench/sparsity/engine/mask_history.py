"""What the statistics remember of a layer's earlier masks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.backends.mask_counts import EVER, FIRST


@dataclass
class MaskHistory:
    begun: bool = False  # the layer has had a mask
    chosen_at: int | None = None  # the step of the present one
    previous: Tensor | None = None
    interval: int = 0  # steps from the previous mask to the present one
    flags: Tensor | None = None  # see backends/mask_counts.py; None until a second mask
    # A fixed mask forgets what it pruned, so its statistics are taken beforehand.
    kept_when_pruned: dict[str, tuple[float, float]] | None = None

    def flags_from(self, mask: Tensor) -> Tensor:
        """The flags, which are made from `mask` if it is the only one so far."""
        if self.flags is None:
            self.flags = mask.view(torch.uint8) * (EVER | FIRST)
        return self.flags

    def retire(self, mask: Tensor, step: int, copy: bool) -> None:
        """Another mask is about to take this one's place. With `copy`, in its very memory."""
        if self.chosen_at is not None and self.chosen_at < step:
            if copy:
                mask = mask.clone() if self.previous is None else self.previous.copy_(mask)
            self.previous = mask
        self.note_choice(step)

    def note_choice(self, step: int) -> None:
        if self.chosen_at is not None and self.chosen_at < step:
            self.interval = step - self.chosen_at
        self.chosen_at = step
