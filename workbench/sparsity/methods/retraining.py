"""Magnitude pruning with training that starts over.

ASP trains dense, prunes, and trains again from fresh optimizer state. Mishra et al. 2021.
AC/DC alternates sparse phases with dense ones. Peste et al. 2021.
IMP prunes in rounds, and rewinds the survivors after each. Frankle & Carbin 2019, Frankle et al.
2020.
"""

import bisect
from dataclasses import dataclass, replace

import workbench as wb
from workbench.methods import Layers, Magnitude, Timeline, Traits, require_duration, require_type
from workbench.schedules import Alternating, OneShot, Rounds, Schedule


@dataclass(frozen=True)
class ASP(Magnitude):
    """Trains dense, prunes half way, and trains again from fresh optimizer state.

    Args:
        score: As for `Magnitude`.

    Example:
        >>> wb.methods.ASP().default_schedule().at
        0.5
    """

    name = "asp"

    def traits(self) -> Traits:
        return replace(super().traits(), together=True)

    def default_schedule(self) -> Schedule:
        return OneShot(at=0.5)

    def after_update(self, layers: Layers, changed: bool) -> None:
        if changed and not any(map(layers.timeline.share, range(layers.step))):  # the first masks
            layers.reset_optimizers()

    def rate_clock(self, timeline: Timeline, step: int) -> tuple[int, int]:
        if step < timeline.start:
            return step, timeline.start
        return step - timeline.start, max(1, (timeline.total or 0) - timeline.start)


@dataclass(frozen=True, kw_only=True)
class ACDC(Magnitude):
    """Sparse and dense phases in turn. Pruned weights start a dense phase from zero.

    Args:
        score: As for `Magnitude`.
        reset_optimizer: Whether the optimizer's state starts it from zero too.

    Example:
        >>> method = wb.methods.ACDC(reset_optimizer=False)
    """

    reset_optimizer: bool = True

    name = "acdc"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_type("reset_optimizer", self.reset_optimizer, bool, "true or false")

    def traits(self) -> Traits:
        return replace(super().traits(), together=True)

    def default_schedule(self) -> Schedule:
        return Alternating()

    def default_allocation(self) -> str:
        return "global"

    def after_update(self, layers: Layers, changed: bool) -> None:
        if changed and layers[0].first and self.reset_optimizer:
            layers.reset_optimizers()


@dataclass(frozen=True, kw_only=True)
class IMP(Magnitude):
    """Lottery tickets: prunes in rounds, each of which starts with fresh optimizer state.

    Args:
        score: As for `Magnitude`.
        rate: The share of the remaining weights that each round prunes.
        rewind: Each pruning takes the whole model back to where it stood after this step. With
            None the weights stay, and only the learning rate starts over.

    Example:
        >>> method = wb.methods.IMP(rate=0.5, rewind=100)
    """

    rate: float = 0.2
    rewind: float | None = 0

    name = "imp"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_duration("rewind", self.rewind or 0)
        self.default_schedule()

    def traits(self) -> Traits:
        return replace(super().traits(), together=True, rewinds=True)

    def default_schedule(self) -> Schedule:
        return Rounds(self.rate, warmup=self.rewind or 0)

    def default_allocation(self) -> str:
        return "global"

    def _rewind_step(self, timeline: Timeline) -> int:
        return timeline.steps("rewind", self.rewind or 0)

    def setup(self, layers: Layers) -> None:
        super().setup(layers)
        timeline = layers.timeline
        if timeline.total is None:
            raise wb.InputError("method 'imp' divides the run into rounds, so give total_steps.")
        if (prunings := timeline.rises) and prunings[0] <= self._rewind_step(timeline):
            raise wb.InputError(
                f"rewind (step {self._rewind_step(timeline)}) must come before the first round "
                f"ends, at step {prunings[0]}."
            )

    def after_update(self, layers: Layers, changed: bool) -> None:
        timeline, step = layers.timeline, layers.step
        if self.rewind is not None and step == self._rewind_step(timeline):
            layers.shared["rewind"] = layers.snapshot()
        # A pruning that closes the run is not undone, since nothing would train the ticket.
        if changed and step in timeline.rises and step != timeline.total:
            layers.reset_optimizers()
            if self.rewind is not None:
                layers.restore(layers.shared["rewind"])

    def rate_clock(self, timeline: Timeline, step: int) -> tuple[int, int]:
        bounds = [0, *timeline.rises, timeline.total or 0]
        done = bisect.bisect_right(timeline.rises, step)
        skipped = self._rewind_step(timeline) if done else 0
        return skipped + step - bounds[done], max(1, skipped + bounds[done + 1] - bounds[done])
