"""A replayed update beside an eager one, bit for bit: on a GPU, or under the host's graphs."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import workbench as wb
from tests.cuda.conftest import ON_GPU
from tests.cuda.host_graphs import HostGraphs
from workbench.native import gpu
from workbench.training.runtime.graphed_update import GraphedUpdate

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), *[pytest.mark.gpu] * ON_GPU]
STEPS = 14
EVERY_THIRD = {"schedule": {"refresh_every": 3}}
RIGL = {"pattern": "unstructured", "sparsity": 0.5, "schedule": {"refresh_every": 6}}
# With how many of the steps are replayed.
RECIPES = {
    "dense": ({"method": "dense"}, 12),
    "a fixed mask": ({"method": "magnitude"}, 12),
    "sr_ste": ({"method": wb.methods.SRSTE(decay=0.1), "pattern": "2:4t"}, 12),
    "seldom refreshed": ({"method": "sr_ste", **EVERY_THIRD}, 9),
    "s_ste": ({"method": "s_ste"}, 12),
    "bi_mask": ({"method": wb.methods.BiMask(candidates=2, permute_every=4, mvue=True)}, 12),
    "dense at both ends": ({"method": "ste", "schedule": {"warmup": 4, "dense_finish": 4}}, 7),
    "rigl": ({"method": "rigl", **RIGL}, 10),
    "asp": ({"method": "asp"}, 9),
    "a ramp": ({"method": "sr_ste", "schedule": wb.schedules.Linear(end=5)}, 8),
}


@pytest.fixture
def device_for(request, monkeypatch):
    def start(fused=False):
        if ON_GPU:
            return gpu.find(torch.device("cuda", 0))
        own = request.getfixturevalue("pretend")("sm_100", compiler=False, fused=fused)
        HostGraphs(own, monkeypatch)
        return own

    return start


class Loop:
    """The trainer's update, on given gradients at fixed addresses, under a falling rate."""

    def __init__(self, device, graphed, recipe, optimizer=torch.optim.AdamW, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(16, 16), nn.Conv1d(8, 4, 2)).to(device.device)
        options = {"lr": 0.1, "fused": True} | options
        self.optimizer = optimizer(self.model.parameters(), **options)
        recipe = {"backend": "cusparselt", "total_steps": STEPS, **recipe}
        self.sparsifier = wb.sparsify(self.model, self.optimizer, **recipe)
        self.sparsifier._count_skipped_steps()
        self.scaler = torch.GradScaler(device.device.type, init_scale=4, growth_interval=5)
        self.graph = GraphedUpdate(self.optimizer, device) if graphed else None
        self.generator = torch.Generator().manual_seed(1)
        for own in self.model.parameters():
            own.grad = torch.zeros_like(own)

    def update(self):
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 5.0, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def step(self, step, size=1.0):
        self.optimizer.param_groups[0]["lr"] = (STEPS - step) / 128  # which fp32 holds exactly
        self.optimizer.zero_grad(set_to_none=False)
        for own in self.model.parameters():
            grad = size * torch.randn(own.shape, generator=self.generator).to(own.device)
            self.scaler.scale((own * grad).sum()).backward()
        self.graph.run(self.update) if self.graph else self.update()

    def state(self):
        layers = self.sparsifier.state_dict()["layers"]
        for layer, own in zip(layers.values(), self.sparsifier._layers.values(), strict=True):
            del layer["pattern"]
            layer["backward"] = own.backward and vars(own.backward)
        moments = self.optimizer.state_dict()
        del moments["param_groups"][0]["sparsifier"]  # a copy of `layers`
        return self.model.state_dict(), moments, self.scaler.get_scale(), layers


def assert_same_steps(ours, eager, between=lambda loop, step: None):
    for step in range(STEPS):
        for loop in (ours, eager):
            between(loop, step)
            loop.step(step, size=torch.inf if step == 9 else 1)
        torch.testing.assert_close(ours.state(), eager.state(), rtol=0, atol=0)
    assert ours.sparsifier.stats() == eager.sparsifier.stats()


@pytest.mark.parametrize("name", RECIPES)
def test_a_replay_is_an_eager_update(device_for, name):
    device, (recipe, replayed) = device_for(), RECIPES[name]
    ours, eager = (Loop(device, graphed, recipe) for graphed in (True, False))
    assert_same_steps(ours, eager)
    assert ours.graph.replayed == replayed


@pytest.mark.parametrize("name", ["sr_ste", "s_ste"])
def test_tritons_kernels_are_replayed_under_sgd(device_for, name):
    device, recipe = device_for(fused=True), RECIPES[name][0]
    ours, eager = (Loop(device, own, recipe, torch.optim.SGD, momentum=0.5) for own in (1, 0))
    assert all(layer.backend.fused for layer in ours.sparsifier._layers.values())
    assert_same_steps(ours, eager)
    assert ours.graph.replayed == STEPS - 2


def edit(loop):
    loop.model[0].weight.data[:3] = 0.5


def load_weights(loop):
    loop.model.load_state_dict({key: own + 1 for key, own in loop.model.state_dict().items()})


def load_state(loop):
    for part in (loop.optimizer, loop.sparsifier):
        part.load_state_dict(copy.deepcopy(part.state_dict()))


def change_betas(loop):
    loop.optimizer.param_groups[0]["betas"] = 0.5, 0.5


def sparsify_again(loop):
    loop.sparsifier = wb.sparsify(loop.model, loop.optimizer, "ste", "1:4", backend="cusparselt")
    loop.sparsifier._count_skipped_steps()


@pytest.mark.parametrize("change", [edit, load_weights, load_state, change_betas, sparsify_again])
def test_what_changes_between_replays_is_followed(device_for, change):
    device = device_for()
    ours, eager = (Loop(device, graphed, RECIPES["sr_ste"][0]) for graphed in (True, False))
    assert_same_steps(ours, eager, lambda loop, step: step == 5 and change(loop))
    assert ours.graph.replayed >= STEPS - 4


@dataclass(frozen=True)
class RisingDecay(wb.methods.SRSTE):
    def before_step(self, layer):
        layer.decay_pruned(0.1 * layer.step)


@pytest.mark.parametrize(
    ("method", "options", "reason"),
    [
        (RisingDecay(), {}, "method 'sr_ste' runs Python in before_step"),
        ("decaying", {}, "method 'decaying' runs Python in effective"),
        ("ste", {"fused": False}, "with fused=true"),
        ("ste", {}, "a hook of your own"),
    ],
)
def test_what_a_graph_would_get_wrong_stays_eager_and_says_why(device_for, method, options, reason):
    device = device_for()
    ours, eager = (Loop(device, own, {"method": method}, **options) for own in (True, False))
    if "hook" in reason:
        ours.optimizer.register_step_post_hook(lambda *_: None)
    assert_same_steps(ours, eager)
    assert ours.graph.replayed == 0 and reason in ours.graph.describe()["updates_eager_because"]


def test_a_recording_that_fails_is_named_and_loses_nothing(pretend, monkeypatch):
    class Nosy(wb.methods.STE):
        @wb.methods.replayable
        def after_step(self, layer):
            float(layer.weight.sum())

    HostGraphs(device := pretend("sm_100", compiler=False), monkeypatch)
    loop = Loop(device, True, {"method": Nosy()})
    loop.step(0), loop.step(1)
    before = copy.deepcopy(loop.state())
    with pytest.raises(wb.TrainingError, match="could not be recorded.*trainer.compile=true"):
        loop.step(1)
    torch.testing.assert_close(loop.state(), before, rtol=0, atol=0)
