"""Code of your own at each step, evaluation and checkpoint. See docs/extending.md."""

from workbench.training.callbacks import Callback, Event

__all__ = ["Callback", "Event"]
