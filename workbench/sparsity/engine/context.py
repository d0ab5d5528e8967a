"""What all the layers of one `wb.sparsify` call have in common."""

import functools
import zlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from workbench.sparsity.calibration.batches import Calibration
from workbench.sparsity.engine.timeline import Timeline
from workbench.sparsity.stats import connectivity

if TYPE_CHECKING:
    from workbench.sparsity.calibration.inputs import Inputs


@dataclass
class Context:
    model: nn.Module
    timeline: Timeline
    calibration: Calibration
    seed: int
    state: dict[str, Any] = field(default_factory=dict)  # a method's, for the model as a whole
    inputs: "Inputs | None" = None  # while masks are being chosen

    @functools.cached_property
    def links(self) -> connectivity.Links:
        return connectivity.find_links(self.model)

    def seed_for(self, name: str, step: int) -> int:
        """A pure function, so ranks agree, and a resume has no generator to restore."""
        sequence = np.random.SeedSequence([self.seed, zlib.crc32(name.encode()), step])
        return int(sequence.generate_state(1)[0])
