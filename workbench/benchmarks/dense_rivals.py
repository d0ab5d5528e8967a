"""Gives a case the other dense set-ups that a CPU has."""

from collections.abc import Callable
from dataclasses import replace

from torch import nn

from workbench.backends import onednn
from workbench.benchmarks.case import Case, Work
from workbench.training.metrics.rivals import ONEDNN, Rival, other_rivals, stock_rival
from workbench.training.runtime.hardware import Hardware


def with_rivals(
    case: Case, hardware: Hardware, model: nn.Module, work_of: Callable[[nn.Module, str], Work]
) -> Case:
    """By `work_of` a copy of the model and a precision. On a GPU, stock torch is the only one."""
    if hardware.runs_ahead:
        return case
    copies = {rival: rival.copy_of(model) for rival in other_rivals(hardware.precision)}
    rivals = {r: work_of(own, r.precision) for r, own in copies.items() if own is not None}
    return replace(case, stock=stock_rival(hardware.precision), rivals=rivals)


def with_onednn(case: Case, work: Callable[[], Work]) -> Case:
    """For one product in fp32."""
    rivals = {Rival(ONEDNN, "fp32"): work()} if onednn.is_available() else {}
    return replace(case, stock=stock_rival("fp32"), rivals=rivals)
