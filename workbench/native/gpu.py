"""Every call that the back ends make into torch.cuda."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from workbench._errors import BackendError
from workbench._internals.torch import graphs_replayed

Work = Callable[[], object]
DEVICE_TYPE = "cuda"


def serves(device: torch.device) -> bool:
    """Under ROCm an AMD GPU is called "cuda" too."""
    return device.type == DEVICE_TYPE and torch.version.hip is None


def why_none() -> str | None:
    """Why this process has no NVIDIA GPU, if it has none."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    return None if torch.cuda.is_available() else "torch finds no CUDA GPU"


def find(device: torch.device) -> "Gpu":
    if reason := why_none():
        raise BackendError(f"it needs CUDA, and {reason}.")
    return _numbered(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _numbered(index: int) -> "Gpu":
    return Gpu(index)


class Gpu:
    def __init__(self, index: int) -> None:
        self.index, self.device = index, torch.device("cuda", index)
        self.name = torch.cuda.get_device_name(index)
        self.capability = torch.cuda.get_device_capability(index)

    def stream(self) -> int:
        return torch.cuda.current_stream(self.index).cuda_stream

    def selected(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self.index)

    def capturing(self) -> bool:
        with self.selected():
            return torch.cuda.is_current_stream_capturing()

    def has_cusparselt(self) -> bool:
        return torch.backends.cusparselt.is_available()

    def require_not_capturing(self, what: str) -> None:
        if self.capturing():
            raise BackendError(
                f"{what} waits for the GPU, which a CUDA graph cannot capture. "
                "Run the same work once before capturing it."
            )

    def interleave(self, works: Sequence[Work], rounds: int, repeats: int = 1) -> list[list[float]]:
        """Each work's times in seconds, turn by turn, by CUDA events around `repeats` calls."""
        self.require_not_capturing("timing a new shape")
        spans: list[list[tuple[Any, Any]]] = [[] for _ in works]
        with self.selected():
            for work in works:
                work()
            for _ in range(rounds):
                for work, own in zip(works, spans, strict=True):
                    self.wait()  # or a slow launch would hide behind its rival's work
                    began = self.mark()
                    for _ in range(repeats):
                        work()
                    own.append((began, self.mark()))
        return [[self.seconds(*span) / repeats for span in own] for own in spans]

    def wait(self) -> None:
        torch.cuda.synchronize(self.index)

    def mark(self) -> Any:
        """The moment at which the work queued so far ends."""
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.index))
        return event

    def seconds(self, began: Any, ended: Any) -> float:
        """Waits for the second mark."""
        ended.synchronize()
        return began.elapsed_time(ended) / 1000

    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.index]

    @functools.cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.index)

    def upload(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Starts copying from pinned memory on a stream of its own. Calling the result puts the
        current stream, and not the host, in wait for the copies."""
        pinned = [tensor.contiguous().pin_memory() for tensor in tensors]
        with torch.cuda.stream(self._copy_stream):
            copies = [tensor.to(self.device, non_blocking=True) for tensor in pinned]
        copied = self._copy_stream.record_event()

        def receive() -> list[Tensor]:
            stream = torch.cuda.current_stream(self.index)
            stream.wait_event(copied)
            for copy in copies:
                copy.record_stream(stream)  # or the next upload could reuse it while it is read
            return copies

        return receive

    def graphs_replayed(self) -> int:
        """How many graphs torch.compile has replayed since `cudagraph_mark_step_begin`."""
        return graphs_replayed(self.index)  # it falls back to plain launches without an error

    def recorded(self, work: Work, stream: torch.cuda.Stream | None = None) -> Work:
        """Runs `work`'s Python but none of its kernels, and returns what launches those."""
        graph, stream = torch.cuda.CUDAGraph(), stream or torch.cuda.Stream(self.index)
        # Other threads, such as one that pins batches, may go on using the GPU.
        capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
        with self.selected(), capture:
            work()
        return graph.replay

    def captured(self, work: Work) -> Work:
        """`work` as a CUDA graph, which replays with no Python in between."""
        with self.selected():
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):
                    work()
            torch.cuda.current_stream().wait_stream(side)
        replay = self.recorded(work, side)
        # The graph holds only addresses. Through `work`, this keeps their tensors alive.
        return lambda work=work: replay()  # type: ignore[misc]
