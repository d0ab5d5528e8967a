"""Where a run computes and in what precision, with the few things that differ on a GPU."""

import contextlib
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from workbench._errors import InputError, require_choice, unknown
from workbench._internals.torch import tree_flatten, tree_unflatten
from workbench._timing import interleave
from workbench.backends.dense import bf16_is_faster
from workbench.data._source import Batch
from workbench.native import gpu as gpus

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_hardware(device: str = "auto", precision: str = "auto") -> "Hardware":
    if not (isinstance(device, str) and re.fullmatch(r"auto|cpu|cuda(:\d+)?", device)):
        raise unknown("device", device, ["auto", "cpu", "cuda", "cuda:0"])
    require_choice("precision", precision, ["auto", *PRECISIONS])
    if device == "cpu" or (device == "auto" and gpus.why_none()):
        if precision == "auto":
            precision = "bf16" if bf16_is_faster() else "fp32"
        return Hardware(torch.device("cpu"), precision)
    if reason := gpus.why_none():
        raise InputError(f"device {device!r} needs CUDA, and {reason}. 'auto' runs anywhere.")
    name = "cuda"
    if ":" in device:
        name = f"cuda:{int(device[5:])}"
        require_choice("device", name, [f"cuda:{i}" for i in range(torch.cuda.device_count())])
    gpu = gpus.find(torch.device(name))
    if precision == "auto":
        precision = "bf16" if gpu.capability >= (8, 0) else "fp32"
    return GpuHardware(gpu, precision)


class Hardware:
    """The CPU, where each operation has ended when it returns."""

    runs_ahead = False  # whether reading a result makes the host wait
    gpu: gpus.Gpu | None = None

    def __init__(self, device: torch.device, precision: str) -> None:
        self.device, self.precision = device, precision

    def describe(self) -> dict[str, str]:
        return {"device": str(self.device), "precision": self.precision}

    def autocast(self) -> torch.autocast:
        reduced = self.precision != "fp32"
        dtype = PRECISIONS[self.precision] if reduced else None
        return torch.autocast(self.device.type, dtype, enabled=reduced)

    def selected(self) -> contextlib.AbstractContextManager[Any]:
        """Makes the device current, and gives the random generators back afterwards."""
        return torch.random.fork_rng(devices=[])

    def random_state(self) -> dict[str, torch.Tensor]:
        return {"random": torch.get_rng_state()}

    def load_random_state(self, state: Mapping[str, Any]) -> None:
        torch.set_rng_state(state["random"])

    def feed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        return iter(batches)

    def mark(self) -> Any:
        return time.perf_counter()

    def seconds(self, began: Any, ended: Any) -> float:
        return ended - began

    def interleave(
        self, works: Sequence[Callable[[], object]], rounds: int, seconds: float
    ) -> list[list[float]]:
        return interleave(works, rounds, seconds)


class GpuHardware(Hardware):
    runs_ahead = True
    gpu: gpus.Gpu

    def __init__(self, gpu: gpus.Gpu, precision: str) -> None:
        super().__init__(gpu.device, precision)
        self.gpu = gpu

    def describe(self) -> dict[str, str]:
        return {**super().describe(), "gpu": self.gpu.name}

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        state = self.gpu.generator().get_state()
        with super().selected(), self.gpu.selected():
            try:
                yield
            finally:
                self.gpu.generator().set_state(state)

    def random_state(self) -> dict[str, torch.Tensor]:
        return {**super().random_state(), "gpu_random": self.gpu.generator().get_state()}

    def load_random_state(self, state: Mapping[str, Any]) -> None:
        super().load_random_state(state)
        if "gpu_random" in state:
            self.gpu.generator().set_state(state["gpu_random"])

    def feed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Each batch is on its way to the GPU while the one before it is computed."""
        uploads = map(self._upload, batches)
        following = next(uploads, None)
        while following is not None:
            arriving, following = following, next(uploads, None)
            yield arriving()

    def _upload(self, batch: Batch) -> Callable[[], Batch]:
        leaves, layout = tree_flatten(batch)
        receive = self.gpu.upload([leaf for leaf in leaves if torch.is_tensor(leaf)])

        def arrived() -> Batch:
            copies = iter(receive())
            return tree_unflatten(
                [next(copies) if torch.is_tensor(x) else x for x in leaves], layout
            )

        return arrived

    def mark(self) -> Any:
        return self.gpu.mark()

    def seconds(self, began: Any, ended: Any) -> float:
        return self.gpu.seconds(began, ended)

    def interleave(
        self, works: Sequence[Callable[[], object]], rounds: int, seconds: float
    ) -> list[list[float]]:
        # Several steps at a time, so that the host gets ahead as it does in training.
        repeats = 3
        once = sum(times[0] for times in self.gpu.interleave(works, 1))
        return self.gpu.interleave(
            works, max(3, min(rounds, int(seconds / once / repeats))), repeats
        )
