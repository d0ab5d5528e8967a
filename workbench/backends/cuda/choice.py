"""Picks the back end for each product on one GPU."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench._errors import BackendError, warn
from workbench.backends import rules
from workbench.backends.cuda.cusparselt import CusparseltBackend
from workbench.backends.cuda.cutlass import CutlassBackend
from workbench.backends.cuda.loading import Loader
from workbench.backends.cuda.products import Stock
from workbench.backends.cuda.race import Course, linear_course, race
from workbench.backends.cuda.tensor_cores import ELEMENTS, GpuBackend, Products
from workbench.backends.cuda.tuning import size_class
from workbench.backends.masked import MaskedBackend
from workbench.backends.triton.block import BlockBackend
from workbench.native import gpu as gpus
from workbench.native.conv_shape import ConvShape
from workbench.native.cuda import BLOCK

BACKENDS: dict[str, Any] = {cls.name: cls for cls in (CutlassBackend, CusparseltBackend)}  # of 2:4
FOR_BLOCKS = BlockBackend.name
NAMES = (*BACKENDS, FOR_BLOCKS)
_LEAST_GAIN = 1.03  # the timing leaves out the cost of our autograd function


@dataclass(frozen=True)
class Verdict:
    products: Any  # a back end, or a Stock
    note: str | None = None


@functools.cache
def for_device(device: torch.device) -> "Choice":
    return Choice(gpus.find(device))


class Choice(Loader):
    """A 2:4 Linear's is made once, so that its backward pass meets the back end of its forward."""

    def __init__(self, gpu: gpus.Gpu) -> None:
        super().__init__(gpu)
        self._verdicts: dict[tuple[Any, ...], dict[tuple[Any, ...], Verdict]] = {}
        self._for_layers: dict[tuple[str, str, str | None], Verdict] = {}
        self._said: set[object] = set()

    def usable(self, requested: str, rule: str | None = rules.HELD) -> list[GpuBackend]:
        """`auto` loads only what could serve `rule`, since a build takes minutes."""
        fitting = [] if rule is None else [FOR_BLOCKS] if rule in rules.BLOCKS else list(BACKENDS)
        found = []
        for name in fitting if requested == "auto" else [requested]:
            if not isinstance(loaded := self.load(name), str):
                found.append(loaded)
            elif requested == "auto":
                self._say_once(name, f"not using back end {name!r}: {loaded}")
            else:
                raise BackendError(f"back end {name!r} cannot run here: {loaded}")
        return found

    def for_masks(self, requested: str, rule: str | None = rules.HELD) -> MaskedBackend:
        return next(iter(self.usable(requested, rule)), None) or self.unaccelerated

    def products(
        self, requested: str, x: Tensor, weight: Tensor, rule: str, training: bool
    ) -> Products:
        verdicts = self._verdicts.setdefault(_layer_key(requested, weight, rule), {})
        call = training, x.dtype in ELEMENTS, size_class(len(x)), str(x.dtype)
        if call not in verdicts:
            course = functools.partial(linear_course, x, weight, rule, training)
            verdicts[call] = self._decide(requested, rule, x.dtype, len(x), course)
            topic = _layer_key(requested, weight, rule) if x.dtype in ELEMENTS else x.dtype
            self._say_if_stock(requested, rule, verdicts[call], topic, weight.shape)
        return verdicts[call].products

    def for_layer(
        self,
        requested: str,
        rule: str,
        key: str,
        density: str | None,
        shape: ConvShape,
        dtype: torch.dtype,
        course: Callable[[], Course],
        earlier: tuple[str, str | None] | None,
    ) -> Verdict:
        """For a product that is not a whole 2:4 Linear's. `density` tells apart the weights whose
        speed depends on it. An `earlier` choice of `auto`'s holds, if it can run."""
        if requested == "auto" and earlier and (verdict := self._named(rule, *earlier)):
            return verdict
        if (verdict := self._for_layers.get((requested, key, density))) is None:
            verdict = self._decide(requested, rule, dtype, shape.tokens, course)
            self._for_layers[requested, key, density] = verdict
            topic = shape.weight_shape if dtype in ELEMENTS else dtype
            self._say_if_stock(requested, rule, verdict, topic, shape.weight_shape)
        return verdict

    def forget_density(self, density: str) -> None:
        self._for_layers = {key: own for key, own in self._for_layers.items() if key[2] != density}

    def choices(self, weight: Tensor, rule: str) -> list[tuple[Any, ...]]:
        """What `auto` has decided for such a Linear."""
        verdicts = self._verdicts.get(_layer_key("auto", weight, rule), {})
        return [(call, own.products.name, own.note) for call, own in verdicts.items()]

    def keep(self, weight: Tensor, rule: str, choices: list[tuple[Any, ...]]) -> None:
        for call, name, note in choices:
            if verdict := self._named(rule, name, note):
                self._verdicts.setdefault(_layer_key("auto", weight, rule), {})[call] = verdict

    def _named(self, rule: str, name: str, note: str | None) -> Verdict | None:
        rivals = self.usable("auto", rule)
        runners: list[Any] = [*rivals, *(rival.stock for rival in rivals[:1])]
        return next((Verdict(runner, note) for runner in runners if runner.name == name), None)

    def _say_if_stock(
        self, requested: str, rule: str, verdict: Verdict, topic: object, shape: tuple[int, ...]
    ) -> None:
        if isinstance(verdict.products, Stock) and self.usable(requested, rule):
            name = "x".join(map(str, shape))
            self._say_once(topic, f"a {name} sparse product runs on stock torch: {verdict.note}.")

    def verdict(self, requested: str, weight: Tensor, rule: str) -> Verdict | None:
        """What was decided for such a weight: in training if there was any, at the most tokens."""
        verdicts = self._verdicts.get(_layer_key(requested, weight, rule))
        return verdicts[max(verdicts, key=lambda call: call[:3])] if verdicts else None

    def _decide(
        self,
        requested: str,
        rule: str,
        dtype: torch.dtype,
        tokens: int,
        course: Callable[[], Course],
    ) -> Verdict:
        if not (rivals := self.usable(requested, rule)):
            return Verdict(Stock(self.unaccelerated), "no back end could be loaded")
        if dtype not in ELEMENTS:
            reason = f"sparse tensor cores take no {dtype}; use bf16 or fp16 autocast"
            return Verdict(rivals[0].stock, reason)
        if requested != "auto":
            return Verdict(rivals[0])
        self.gpu.require_not_capturing("timing a new shape")
        try:
            with torch.no_grad():
                gains, failures = race(self.gpu, course(), rivals)
        except torch.OutOfMemoryError:  # a race holds more than the layer itself will
            return Verdict(rivals[0].stock, f"the GPU was too full to time it at {tokens} tokens")
        notes = [f"{name} {gain:.2f}x" for name, gain in gains.items()]
        for name, reason in failures.items():
            notes.append(f"{name} failed ({reason})")
            self._say_once((name, reason), f"{notes[-1]}, and is dropped for this size.")
        best = max(rivals, key=lambda rival: gains.get(rival.name, 0))
        return Verdict(
            best if gains.get(best.name, 0) > _LEAST_GAIN else rivals[0].stock,
            ", ".join([f"timed against dense at {tokens} tokens", *notes]),
        )

    def _say_once(self, topic: object, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warn(message)


def _layer_key(requested: str, weight: Tensor, rule: str) -> tuple[Any, ...]:
    # A sparse activation's rows are tokens, and so vary. Ragged rows cost a copy of the output.
    rows, columns = weight.shape
    return requested, rule, weight.dtype, size_class(rows), rows % BLOCK == 0, columns
