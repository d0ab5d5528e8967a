"""What only a real GPU can show: streams, graphs, and that nothing waits."""

import pytest
import torch
from torch import nn

import workbench as wb
from tests.cuda.parity import assert_exact, expected, make_layer, outputs
from tests.oracles import integers
from workbench.backends.cuda import choice
from workbench.backends.mvue import draws_for, estimate_rows
from workbench.nn import SemiSparseActivationLinear, SemiSparseLinear
from workbench.training.runtime.hardware import GpuHardware

pytestmark = pytest.mark.gpu
SHAPE = (130, 257, 256)


def test_a_side_stream(site):
    layer, x, dy = make_layer(site, SemiSparseLinear, SHAPE)
    outputs(layer, x, dy)  # the first call times its tiles, which would hide a missing wait
    later = integers(*layer.weight.shape, most=2).to(layer.weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a launch on any other stream would see the old weight
        layer.weight.data.copy_(later)
        results = outputs(layer, x, dy)
    torch.cuda.synchronize()
    assert_exact(results, expected(layer, x, dy))


@pytest.mark.parametrize("cls", [SemiSparseLinear, SemiSparseActivationLinear, None])
def test_a_graph_replays_on_new_values(site, cls):
    layer, x, dy = make_layer(site, cls, SHAPE)
    if cls is None:
        wb.sparsify(layer, pattern="2:4t", backend=site.backend)
    results = []

    def work():
        results[:] = [t.detach() for t in outputs(layer, x, dy)]

    replay = site.gpu.captured(work)
    layer.weight.data.neg_()
    x.data.copy_(integers(*x.shape, most=2))
    replay()
    assert_exact(results, expected(layer, x, dy))
    assert len(site.products) == 8


def test_a_graph_draws_anew_for_mvue_at_each_replay(site):
    layer, x, dy = make_layer(site, None, SHAPE)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    method = wb.methods.STE(mvue=True)
    sparsifier = wb.sparsify(layer, optimizer, method, "2:4t", backend=site.backend)
    dy, results = dy.clamp(-1, 1), []

    def work():
        results[:] = [t.detach() for t in outputs(layer, x, dy)]

    replay, seen = site.gpu.captured(work), []
    for steps_first in (False, False, True):
        if steps_first:
            optimizer.step()
        seed = sparsifier._layers["weight"].backward.seed + 1
        replay()
        estimate = estimate_rows(dy, draws_for(dy, seed))
        assert torch.equal(results[2].float(), estimate.float().T @ x.detach().float())
        assert not any(torch.equal(results[2], earlier) for earlier in seen)
        seen.append(results[2].clone())


def test_prefetched_batches_arrive_whole_behind_slow_work(site):
    batches = [(torch.full((512, 1024), float(i))[:, ::2], torch.tensor([i])) for i in range(8)]
    seen = []
    for inputs, targets in GpuHardware(site.gpu, "bf16").feed(batches):
        torch.cuda._sleep(20_000_000)
        seen.append(torch.stack([inputs.min(), inputs.max(), targets[0].float()]))
    assert torch.stack(seen).tolist() == [[i] * 3 for i in range(8)]


@pytest.fixture
def alone(site, monkeypatch):
    """`auto` knows only this back end, so that testing cusparselt does not wait for a build."""
    monkeypatch.setattr(choice, "BACKENDS", {site.backend: choice.BACKENDS[site.backend]})


@pytest.mark.filterwarnings("ignore:.*runs on stock torch")
def test_auto_is_right_whichever_it_takes(site, alone):
    layer, x, dy = make_layer(site, None, SHAPE)
    layer = SemiSparseLinear.from_dense(layer)
    assert_exact(outputs(layer, x, dy), expected(layer, x, dy))


def test_a_model_that_moves_to_the_gpu_after_sparsify(site, alone):
    layer = nn.Linear(64, 64)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    sparsifier = wb.sparsify(layer, optimizer, "sr_ste", "2:4t")
    layer.to(site.gpu.device)
    optimizer.step()
    assert sparsifier.report()["weight"].backend == site.backend
    assert wb.check_mask(layer.weight, "2:4t")
