"""The forward pass, the loss and the backward pass as CUDA graphs, which torch.compile records.

The rest of a step is a graph of our own recording: see graphed_update.py.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from workbench._errors import InputError, warn
from workbench._internals.torch import copy_all
from workbench.native.gpu import Gpu
from workbench.nn.modules.accelerated import Accelerated
from workbench.nn.ops.config import LayerConfig

CUDA_GRAPHS = "reduce-overhead"  # torch's name for Inductor with CUDA graphs
_WITHOUT_INDUCTOR = "cudagraphs"  # the compiler of torch's that does nothing but record
# The first is eager, torch warms up in the second, and it records in the third.
PASSES_BEFORE_REPLAY = 3
_PATIENCE = 20  # passes with no replay, after which torch is taken to have given up

Metrics = dict[str, Tensor]


class GraphedPasses:
    """Nothing that a pass hands on lies in the graphs' memory, which the next one overwrites."""

    def __init__(self, model: nn.Module, gpu: Gpu) -> None:
        self._model, self.gpu = model, gpu
        self.passes = self.replayed = self.graphs = 0
        self._since_replay, self._warned = 0, False
        self.follow_model()

    def follow_model(self) -> None:
        self._modules = list(self._model.modules())
        self._parameters = list(self._model.parameters())
        self._gradients: dict[Tensor, Tensor] = {}
        self._arrangement: object = None
        self._masks: dict[int, Tensor] = {}

    def describe(self) -> dict[str, object]:
        """`graphs` is how many the last replayed pass took: 2, unless the model breaks them up."""
        return {"passes": self.passes, "replayed": self.replayed, "graphs": self.graphs}

    def run(self, one_pass: Callable[[], Metrics]) -> Metrics:
        self.passes += 1
        setups = list(self._setups())
        arrangement = [(type(m), s.backend, s.rule, s.backward is None) for m, s in setups]
        if arrangement != self._arrangement:
            # A back end's first use waits for the GPU, and may keep tensors. In torch's own
            # warm-up those would come from the graphs' memory.
            self._arrangement, self._since_replay, self._masks = arrangement, 0, {}
            with torch.compiler.set_stance("force_eager"):
                return one_pass()
        self._steady_masks([setup for _, setup in setups])
        torch.compiler.cudagraph_mark_step_begin()
        with self._gradients_kept():
            metrics = {name: value.clone() for name, value in one_pass().items()}
        self._count(self.gpu.graphs_replayed())
        return metrics

    def _setups(self) -> Iterator[tuple[nn.Module, LayerConfig]]:
        for module in self._modules:
            if isinstance(module, Accelerated):
                yield from ((module, setup) for setup in module._sparse.values())

    def _steady_masks(self, setups: list[LayerConfig]) -> None:
        """A method makes its backward mask anew each step, and a graph reads a fixed address."""
        for index, setup in enumerate(setups):
            if (rule := setup.backward) is not None and rule.mask is not None:
                if index not in self._masks:
                    self._masks[index] = torch.empty_like(rule.mask)
                if rule.mask is not self._masks[index]:
                    rule.mask = self._masks[index].copy_(rule.mask)

    @contextlib.contextmanager
    def _gradients_kept(self) -> Iterator[None]:
        """Autograd adopts a graph's output as a first gradient, and adds later ones in place. Each
        moves to a place of its own, where the update's graph finds it at every step."""
        lacking = [own for own in self._parameters if own.grad is None]
        yield
        if adopted := {own: own.grad for own in lacking if own.grad is not None}:
            for own in adopted:
                if own not in self._gradients:
                    self._gradients[own] = torch.empty_like(own)
                own.grad = self._gradients[own]
            copy_all([self._gradients[own] for own in adopted], list(adopted.values()))

    def _count(self, graphs: int) -> None:
        if graphs:
            self.replayed, self.graphs, self._since_replay = self.replayed + 1, graphs, 0
            return
        self._since_replay += 1
        if self._since_replay == _PATIENCE and not self._warned:
            self._warned = True
            warn(
                f"trainer.compile asks for CUDA graphs, but torch has replayed none in {_PATIENCE} "
                "passes, which ran without them. TORCH_LOGS=cudagraphs,graph_breaks says why."
            )


def passes_for(
    compiler: bool | str, model: nn.Module, gpu: Gpu | None, ranks: int
) -> GraphedPasses | None:
    """None unless this value of `trainer.compile` records graphs."""
    if compiler != CUDA_GRAPHS and (compiler != _WITHOUT_INDUCTOR or gpu is None):
        return None
    advice = "Use trainer.compile=true."
    if gpu is None:
        raise InputError(
            f"trainer.compile={compiler} records CUDA graphs, and this run has no GPU. {advice}"
        )
    if ranks > 1:
        raise InputError(
            f"trainer.compile={compiler} is for one process, not {ranks}: sharded weights move "
            f"at every pass, and DDP's exchanges would break the graphs up. {advice}"
        )
    return GraphedPasses(model, gpu)
