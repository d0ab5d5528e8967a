"""The shipped data sets."""

from workbench.data._fashion_mnist import FashionMNIST
from workbench.data._python_source import PythonSource

__all__ = ["FashionMNIST", "PythonSource"]
