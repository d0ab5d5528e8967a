"""The shipped models, made of stock modules."""

from workbench.models._gpt import GPT
from workbench.models._mlp import MLP

__all__ = ["GPT", "MLP"]
