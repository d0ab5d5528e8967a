"""CUDA graphs, played by the host: their rules, and none of their speed."""

import gc

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from workbench.backends.triton import step
from workbench.native.cuda import CudaKernels


class HostGraphs:
    """A graph's first call is its warm-up, and its second its recording. From then on nothing in it
    may wait for the device, and each new pass destroys what the last one returned."""

    def __init__(self, gpu, monkeypatch):
        self._gpu, self._monkeypatch = gpu, monkeypatch
        self._outputs, self._replayed = [], 0
        self.leaks = None  # if a list, it gets the shape of each tensor that outlives its graph
        compile, backend = torch.compile, aot_autograd(fw_compiler=self._graph)

        def compile_for_host(module, **options):
            assert options in ({"mode": "reduce-overhead"}, {"backend": "cudagraphs"})
            # In a function, since Lightning, once imported, copies torch.compile's arguments.
            return compile(module, backend=lambda *traced: backend(*traced), fullgraph=True)

        monkeypatch.setattr(torch, "compile", compile_for_host)
        monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", self._begin)
        monkeypatch.setattr(gpu, "graphs_replayed", lambda: self._replayed)
        monkeypatch.setattr(gpu, "recorded", self._recorded)

    def _recorded(self, work):
        """As on a GPU, recording changes no value, and a replay runs none of `work`'s Python."""
        recording = _Recording()
        with self._monkeypatch.context() as patch:
            self._capture(patch)
            for owner, name in ((step, "launch"), (CudaKernels, "select")):
                patch.setattr(owner, name, recording.deferred(getattr(owner, name)))
            try:
                with recording:
                    work()
            finally:
                recording.undo()
        return recording.replay

    def _capture(self, patch):
        patch.setattr(self._gpu, "in_capture", True)
        for name in ("__bool__", "__float__", "__int__", "item", "tolist"):
            patch.setattr(torch.Tensor, name, _refuse)

    def _begin(self):
        for storage in self._outputs:
            storage.fill_(255)  # NaN in every floating-point type
        self._outputs, self._replayed = [], 0

    def _graph(self, module, examples):
        calls = []

        def call(*inputs):
            before = None if self.leaks is None else _live_tensors()
            with self._monkeypatch.context() as patch:
                if calls:
                    self._capture(patch)
                outputs = module(*inputs)
            given, made = _by_address(inputs), _by_address(outputs)
            self._outputs += [t.untyped_storage() for at, t in made.items() if at not in given]
            if before is not None:
                known = before | made
                self.leaks += [t.shape for at, t in _live_tensors().items() if at not in known]
            self._replayed += len(calls) >= 2
            calls.append(None)
            return outputs

        return make_boxed_func(call)


class _Recording(TorchDispatchMode):
    """Every launch, with its plain numbers and the memory that its tensors had at that moment."""

    def __init__(self):
        super().__init__()
        self._launches, self._before = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.is_view or func.namespace == "profiler":
            return func(*args, **kwargs or {})
        given = _aliases((args, kwargs or {}))
        for address, own in _by_address(tree_leaves(given)).items():
            if address not in self._before:
                self._before[address] = own.untyped_storage(), own.untyped_storage().clone()
        result = func(*args, **kwargs or {})
        self._launches.append((func, *given, _aliases(result)))
        return result

    def deferred(self, launch):
        return lambda *args, **kwargs: self._launches.append(
            (launch, *_aliases((args, kwargs)), [])
        )

    def undo(self):
        for storage, values in self._before.values():
            storage.copy_(values)

    @torch.no_grad()
    def replay(self):
        for launch, args, kwargs, outputs in self._launches:
            results = tree_leaves(launch(*args, **kwargs))
            for output, result in zip(tree_leaves(outputs), results, strict=False):
                if isinstance(output, torch.Tensor) and output is not result:
                    output.copy_(result)


def _aliases(values):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, values)


def _refuse(*_):
    raise RuntimeError("a graph cannot capture the reading of a tensor")


def _by_address(values):
    tensors = (own for own in values if type(own) in (torch.Tensor, torch.nn.Parameter))
    dense = (own for own in tensors if torch._C._has_storage(own))
    return {own.untyped_storage()._cdata: own for own in dense}


def _live_tensors():
    return _by_address(gc.get_objects())
