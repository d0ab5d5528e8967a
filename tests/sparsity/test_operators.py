"""On a GPU with no Triton, each of plain torch's operators is a launch. The counts are exact."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import workbench as wb
from tests.oracles import greedy_mask, integers
from workbench.backends import MASKED
from workbench.patterns import NM

STEPS = 1000
METHODS = {
    **{name: name for name in ("magnitude", "ste", "sr_ste", "s_ste", "decaying", "slope", "set")},
    "sr_ste with mvue": wb.methods.SRSTE(mvue=True),
    "bi_mask": wb.methods.BiMask(candidates=1),
    "step": wb.methods.STEP(earliest=0, latest=1),
}
CASES = [
    *((name, "2:4") for name in METHODS),
    *((name, "2:4t") for name in METHODS if name != "s_ste"),
    *((name, pattern) for name in ("s_ste", "bi_mask") for pattern in ("4:8", "1:16")),
    ("sr_ste", "64:2:8"),
]


class Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("name", "pattern", "layers", "width", "most"),
    [
        *((*case, *size) for case in CASES for size in [(1, 512, 100), (24, 256, 600)]),
        *((*case, 1, 2048, 100) for case in [("sr_ste", "2:4t"), ("s_ste", "2:4")]),
    ],
)
def test_an_ordinary_step_takes_few_operators(name, pattern, layers, width, most):
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    wb.sparsify(model, optimizer, METHODS[name], pattern, total_steps=STEPS, backend="masked")
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    for _ in range(2 if name == "step" else 1):  # the first sparse step makes the state
        optimizer.step()
    with Counter() as counter:
        optimizer.step()
    assert layers < counter.count <= most


@pytest.mark.parametrize("pattern", [NM(2, 4), NM(2, 4, True), NM(3, 16), NM(5, 9, True)], ids=str)
def test_layers_that_are_chosen_together_each_get_their_own_mask(pattern, monkeypatch):
    monkeypatch.setattr("workbench.backends.masked.BULK", 1000)
    weights = [integers(*shape) for shape in [(10, 18), (7, 21), (10, 18), (10, 18)] * 3]
    weights[2] = weights[2].bfloat16()
    for weight, mask in zip(weights, MASKED.choose_each(weights, pattern), strict=True):
        rule = pattern.n, pattern.m, pattern.transposable
        assert torch.equal(mask, greedy_mask(weight.abs(), *rule))


@pytest.mark.parametrize("backend", ["masked", "cpu"])
def test_a_subclass_of_a_pattern_chooses_in_its_own_way(backend):
    class Smallest(NM):
        def choose(self, scores):
            return super().choose(-scores)

    layer = nn.Linear(8, 8)
    expected, optimizer = greedy_mask(-layer.weight.abs()), torch.optim.SGD(layer.parameters())
    sparsifier = wb.sparsify(layer, optimizer, "ste", Smallest(2, 4), backend=backend)
    optimizer.step()
    assert torch.equal(sparsifier.masks()["weight"], expected)
