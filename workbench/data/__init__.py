"""The shipped data sets."""

from workbench.data._cifar10 import CIFAR10
from workbench.data._dataset import Datasets
from workbench.data._fashion_mnist import FashionMNIST
from workbench.data._python_source import PythonSource

__all__ = ["CIFAR10", "Datasets", "FashionMNIST", "PythonSource"]
