"""Which masks are legal, and how to pick the best one."""

from workbench.patterns._adjustable import Block, Channel, FanIn, Unstructured
from workbench.patterns._masks import check_mask, make_mask
from workbench.patterns._nm import NM
from workbench.patterns._parse import parse_pattern
from workbench.patterns._protocol import Pattern
from workbench.patterns._vnm import VNM

__all__ = [
    "NM",
    "VNM",
    "Block",
    "Channel",
    "FanIn",
    "Pattern",
    "Unstructured",
    "check_mask",
    "make_mask",
    "parse_pattern",
]
