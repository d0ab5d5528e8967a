"""The shipped data sets, and readers of the user's own. See docs/data.md."""

from workbench.data._arrays import Arrays
from workbench.data._cifar10 import CIFAR10
from workbench.data._dataset import Datasets
from workbench.data._fashion_mnist import FashionMNIST
from workbench.data._huggingface import HuggingFaceText
from workbench.data._image_folder import ImageFolder
from workbench.data._mnist import MNIST
from workbench.data._python_source import PythonSource
from workbench.data._text import TextFiles

__all__ = [
    "CIFAR10",
    "MNIST",
    "Arrays",
    "Datasets",
    "FashionMNIST",
    "HuggingFaceText",
    "ImageFolder",
    "PythonSource",
    "TextFiles",
]
