"""torch.compile's CUDA graphs, played by the host: their rules, and none of their speed."""

import gc

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func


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
            return compile(module, backend=backend, fullgraph=True)

        monkeypatch.setattr(torch, "compile", compile_for_host)
        monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", self._begin)
        monkeypatch.setattr(gpu, "graphs_replayed", lambda: self._replayed)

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
                    patch.setattr(self._gpu, "in_capture", True)
                    for name in ("__bool__", "__float__", "__int__", "item", "tolist"):
                        patch.setattr(torch.Tensor, name, _refuse)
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


def _refuse(*_):
    raise RuntimeError("a graph cannot capture the reading of a tensor")


def _by_address(values):
    tensors = (own for own in values if type(own) in (torch.Tensor, torch.nn.Parameter))
    dense = (own for own in tensors if torch._C._has_storage(own))
    return {own.untyped_storage()._cdata: own for own in dense}


def _live_tensors():
    return _by_address(gc.get_objects())
