"""Which masks are legal, and how to pick the best one."""

from workbench.patterns._masks import check_mask, make_mask
from workbench.patterns._nm import NM
from workbench.patterns._parse import Pattern, parse_pattern

__all__ = ["NM", "Pattern", "check_mask", "make_mask", "parse_pattern"]
