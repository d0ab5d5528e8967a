"""The shipped models, made of stock modules."""

from workbench.models._cnn import CNN
from workbench.models._gpt import GPT
from workbench.models._mlp import MLP
from workbench.models._resnet import ResNet

__all__ = ["CNN", "GPT", "MLP", "ResNet"]
