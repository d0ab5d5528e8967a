"""Loads the back ends of one GPU, and picks the one for each product."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench._errors import BackendError, warn
from workbench.backends import rules
from workbench.backends.cuda.cusparselt import CusparseltBackend
from workbench.backends.cuda.cutlass import CutlassBackend
from workbench.backends.cuda.products import Products, Stock, new_kept
from workbench.backends.cuda.tensor_cores import ELEMENTS, TensorCoreBackend
from workbench.backends.cuda.tuning import size_class
from workbench.backends.masked import MASKED, MaskedBackend
from workbench.native import gpu as gpus
from workbench.native.cuda import BLOCK
from workbench.native.problem import Problem

BACKENDS: dict[str, Any] = {cls.name: cls for cls in (CutlassBackend, CusparseltBackend)}
WorkOf = Callable[[Products], Callable[[], object]]
_ROUNDS, _REPEATS = 5, 3
_LEAST_GAIN = 1.03  # the timing leaves out the cost of our autograd function


@dataclass(frozen=True)
class Verdict:
    products: Products
    note: str | None = None


@functools.cache
def for_device(device: torch.device) -> "Choice":
    return Choice(gpus.find(device))


class Choice:
    """Everything is decided once, so a backward pass meets the back end of its forward."""

    def __init__(self, gpu: gpus.Gpu) -> None:
        self._gpu = gpu
        self._loaded: dict[str, TensorCoreBackend | str] = {}
        self._verdicts: dict[tuple[Any, ...], dict[tuple[Any, ...], Verdict]] = {}
        self._for_layers: dict[tuple[str, str], Verdict] = {}
        self._said: set[object] = set()

    def load(self, name: str) -> TensorCoreBackend | str:
        """The back end, past its self-test, or why there is none."""
        if name not in self._loaded:
            self._gpu.require_not_capturing("a back end's self-test")

            def start() -> None:
                self._loaded[name] = BACKENDS[name].load(self._gpu)

            with torch.autocast(self._gpu.device.type, enabled=False), torch.no_grad():
                if reason := _failure(start):
                    self._loaded[name] = reason
        return self._loaded[name]

    def usable(self, requested: str) -> list[TensorCoreBackend]:
        found = []
        for name in BACKENDS if requested == "auto" else [requested]:
            if not isinstance(loaded := self.load(name), str):
                found.append(loaded)
            elif requested == "auto":
                self._say_once(name, f"not using back end {name!r}: {loaded}")
            else:
                raise BackendError(f"back end {name!r} cannot run here: {loaded}")
        return found

    def for_masks(self, requested: str) -> MaskedBackend:
        return next(iter(self.usable(requested)), MASKED)

    def products(
        self, requested: str, x: Tensor, weight: Tensor, rule: str, training: bool
    ) -> Products:
        verdicts = self._verdicts.setdefault(_layer_key(requested, weight, rule), {})
        call = training, x.dtype in ELEMENTS, size_class(len(x)), str(x.dtype)
        if call not in verdicts:
            verdicts[call] = self._without_timing(requested, x.dtype) or self._time_linear(
                x, weight, rule, training
            )
            topic = _layer_key(requested, weight, rule) if x.dtype in ELEMENTS else x.dtype
            self._say_if_stock(requested, verdicts[call], topic, weight.shape)
        return verdicts[call].products

    def for_layer(
        self,
        requested: str,
        key: str,
        p: Problem,
        dtype: torch.dtype,
        work_of: WorkOf,
        earlier: tuple[str, str | None] | None,
    ) -> Verdict:
        """For a product that is not a whole Linear's. An `earlier` choice holds, if it can run."""
        if earlier and (verdict := self._named(*earlier)):
            return verdict
        if (requested, key) not in self._for_layers:
            with torch.no_grad():
                verdict = self._without_timing(requested, dtype) or self._race(p.tokens, work_of)
            self._for_layers[requested, key] = verdict
            topic = p.weight_shape if dtype in ELEMENTS else dtype
            self._say_if_stock(requested, verdict, topic, p.weight_shape)
        return self._for_layers[requested, key]

    def choices(self, weight: Tensor, rule: str) -> list[tuple[Any, ...]]:
        """What `auto` has decided for such a Linear."""
        verdicts = self._verdicts.get(_layer_key("auto", weight, rule), {})
        return [(call, own.products.name, own.note) for call, own in verdicts.items()]

    def keep(self, weight: Tensor, rule: str, choices: list[tuple[Any, ...]]) -> None:
        for call, name, note in choices:
            if verdict := self._named(name, note):
                self._verdicts.setdefault(_layer_key("auto", weight, rule), {})[call] = verdict

    def _named(self, name: str, note: str | None) -> Verdict | None:
        rivals = self.usable("auto")
        runners: list[Products] = [*rivals, *(rival.stock for rival in rivals[:1])]
        return next((Verdict(runner, note) for runner in runners if runner.name == name), None)

    def _say_if_stock(
        self, requested: str, verdict: Verdict, topic: object, shape: tuple[int, ...]
    ) -> None:
        if isinstance(verdict.products, Stock) and self.usable(requested):
            name = "x".join(map(str, shape))
            self._say_once(topic, f"a {name} sparse product runs on stock torch: {verdict.note}.")

    def verdict(self, requested: str, weight: Tensor, rule: str) -> Verdict | None:
        """What was decided for such a weight: in training if there was any, at the most tokens."""
        verdicts = self._verdicts.get(_layer_key(requested, weight, rule))
        return verdicts[max(verdicts, key=lambda call: call[:3])] if verdicts else None

    def _without_timing(self, requested: str, dtype: torch.dtype) -> Verdict | None:
        if not (rivals := self.usable(requested)):
            return Verdict(Stock(MASKED), "no back end could be loaded")
        if dtype not in ELEMENTS:
            reason = f"sparse tensor cores take no {dtype}; use bf16 or fp16 autocast"
            return Verdict(rivals[0].stock, reason)
        return None if requested == "auto" else Verdict(rivals[0])

    def _time_linear(self, x: Tensor, weight: Tensor, rule: str, training: bool) -> Verdict:
        first = self.usable("auto")[0]
        with torch.no_grad():
            if rule not in rules.PRUNING:  # as later steps will find it, whatever it holds now
                weight = first.pruned(weight, rules.PRUNED_TO)
                if training:
                    first.vouch(weight)
            return self._race(
                len(x),
                lambda products: functools.partial(_work, x, weight, rule, training, products),
            )

    def _race(self, tokens: int, work_of: WorkOf) -> Verdict:
        self._gpu.require_not_capturing("timing a new shape")
        rivals = self.usable("auto")
        runners: list[Products] = [rivals[0].stock]
        failures = []
        for rival in rivals:
            if reason := _failure(lambda rival=rival: work_of(rival)()):
                failures.append(f"{rival.name} failed ({reason})")
                self._say_once(
                    (rival.name, reason), f"{failures[-1]}, and is dropped for this size."
                )
            else:
                runners.append(rival)
        works = list(map(work_of, runners))
        dense, *ours = map(statistics.median, self._gpu.interleave(works, _ROUNDS, _REPEATS))
        gains = {rival: dense / seconds for rival, seconds in zip(runners[1:], ours, strict=True)}
        speeds = [f"{rival.name} {gain:.2f}x" for rival, gain in gains.items()]
        best = max(runners, key=lambda runner: gains.get(runner, _LEAST_GAIN))
        return Verdict(
            best, ", ".join([f"timed against dense at {tokens} tokens", *speeds, *failures])
        )

    def _say_once(self, topic: object, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warn(message)


def _work(x: Tensor, weight: Tensor, rule: str, training: bool, products: Products) -> None:
    kept = new_kept(weight, rule) if training else None
    y = products.forward(x, weight, None, rule, kept)
    if kept is not None:
        products.input_gradient(y, weight, rule, kept)


def _failure(work: Callable[..., object]) -> str | None:
    """What went wrong, by our account or by torch's. A full GPU is no fault of the back end."""
    try:
        work()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return str(error)
    return None


def _layer_key(requested: str, weight: Tensor, rule: str) -> tuple[Any, ...]:
    # A sparse activation's rows are tokens, and so vary. Ragged rows cost a copy of the output.
    rows, columns = weight.shape
    return requested, rule, weight.dtype, size_class(rows), rows % BLOCK == 0, columns
