"""What all the layers of one `wb.sparsify` call have in common."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from workbench.sparsity.calibration.batches import Calibration
from workbench.sparsity.engine.timeline import Timeline


@dataclass
class Context:
    model: nn.Module
    timeline: Timeline
    calibration: Calibration
    seed: int
    state: dict[str, Any] = field(default_factory=dict)  # a method's, for the model as a whole

    def seed_for(self, name: str, step: int) -> int:
        """A pure function, so ranks agree, and a resume has no generator to restore."""
        sequence = np.random.SeedSequence([self.seed, zlib.crc32(name.encode()), step])
        return int(sequence.generate_state(1)[0])
