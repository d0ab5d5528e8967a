"""`trainer.compile=reduce-overhead` beside eager steps, on a GPU or under the host's graphs."""

from types import SimpleNamespace

import pytest
import torch

import workbench as wb
from tests.cuda.host_graphs import HostGraphs
from tests.cuda.test_learner import clipped, counting
from tests.processes import TINY
from workbench.models import GPT, MLP
from workbench.native import gpu
from workbench.training.runtime.cuda_graphs import CUDA_GRAPHS
from workbench.training.runtime.hardware import GpuHardware, Hardware
from workbench.training.runtime.ranks import Ranks
from workbench.training.tasks import Classification, NextToken
from workbench.training.trainer import Trainer

STEPS = 8
RECIPES = {
    "sr_ste": {"method": "sr_ste", "pattern": "2:4t"},
    "a fixed mask": {"method": "magnitude", "pattern": "2:4"},
    "mvue": {"method": wb.methods.SRSTE(mvue=True), "pattern": "2:4t"},
    "bi_mask": {"method": wb.methods.BiMask(candidates=2), "pattern": "2:4"},
}
BLOCKS = {"method": "magnitude", "pattern": "block:32x32", "sparsity": 0.5}
SLOW = pytest.mark.cuda  # which keeps a test out of `make test`


@pytest.fixture
def graphs(site, monkeypatch):
    """None on a real GPU."""
    torch.compiler.reset()
    yield None if site.gpu.device.type == "cuda" else HostGraphs(site.gpu, monkeypatch)
    torch.compiler.reset()


def mlp_on(site, compile, recipe, accumulate=1, precision="bf16"):
    torch.manual_seed(0)
    model = MLP(64, 4, hidden=[64, 64]).to(site.gpu.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, fused=True)
    options = {"exclude": "head", "backend": site.backend, "total_steps": 2 * STEPS}
    sparsifier = wb.sparsify(model, optimizer, **recipe, **options)
    hardware, settings = GpuHardware(site.gpu, precision), clipped(accumulate, compile=compile)
    return Trainer(model, optimizer, Classification(), hardware, settings), sparsifier


def points(trainer, steps=STEPS):
    """Each batch is another, so that a replay on stale inputs would show."""
    inputs = torch.randn(steps, 32, 64, generator=torch.Generator().manual_seed(1))
    return trainer.hardware.feed((own, own[:, :4].argmax(1)) for own in inputs)


def steps_of(trainer, batches):
    """Each step's loss, which is read only at the end, as the trainer's is, and its gradient."""
    losses, gradients = [], []
    for batch in batches:
        losses.append(trainer.train_step(batch)["loss"])
        gradients.append(torch.cat([own.grad.flatten() for own in trainer.model.parameters()]))
    return torch.stack(losses), gradients


def assert_alike(ours, eager):
    """Inductor rounds to 16 bits in fewer places, which may tip a tie or a sample."""
    torch.testing.assert_close(ours[0], eager[0], rtol=0.02, atol=0)
    errors = [float((a - b).norm() / b.norm()) for a, b in zip(ours[1], eager[1], strict=True)]
    assert all(error < 0.2 for error in errors), errors


@pytest.mark.parametrize(
    "recipe", ["sr_ste", *(pytest.param(own, marks=SLOW) for own in [*RECIPES][1:])]
)
def test_graphs_train_as_eager_steps_do(site, graphs, recipe):
    eager, _ = mlp_on(site, False, RECIPES[recipe], accumulate=2)
    ours, _ = mlp_on(site, CUDA_GRAPHS, RECIPES[recipe], accumulate=2)
    expected, before = steps_of(eager, points(eager)), len(site.products)
    assert_alike(steps_of(ours, points(ours)), expected)
    assert ours.graphs.describe() == {"passes": 2 * STEPS, "replayed": 2 * STEPS - 3, "graphs": 2}
    assert len(site.products) > before and ours.graphed_update.replayed >= STEPS - 3


def test_the_start_of_the_sparse_phase_is_recorded_anew(site, graphs):
    late = {**RECIPES["sr_ste"], "schedule": wb.schedules.Constant(warmup=5)}
    eager, _ = mlp_on(site, False, late, precision="fp16")
    ours, sparsifier = mlp_on(site, CUDA_GRAPHS, late, precision="fp16")
    assert_alike(steps_of(ours, points(ours, 10)), steps_of(eager, points(eager, 10)))
    assert ours.graphs.describe() == {"passes": 10, "replayed": 4, "graphs": 2}
    assert {own.backend for own in sparsifier.report().values() if not own.skipped} == {
        site.backend
    }


@pytest.mark.gpu
@pytest.mark.parametrize(("compiler", "recomputes"), [(CUDA_GRAPHS, True), ("cudagraphs", False)])
def test_a_gpt_learns_in_graphs(site, graphs, compiler, recomputes):
    losses = []
    for compile in (False, compiler):
        torch.manual_seed(0)
        model = GPT(16, context=8, width=128, depth=2).to(site.gpu.device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.002, fused=True)
        wb.sparsify(model, optimizer, "sr_ste", "2:4t", exclude="head", backend=site.backend)
        settings = clipped(activation_checkpointing=recomputes, compile=compile)
        trainer = Trainer(model, optimizer, NextToken(), GpuHardware(site.gpu, "bf16"), settings)
        losses.append(steps_of(trainer, counting(trainer, STEPS))[0].tolist())
    assert losses[1] == pytest.approx(losses[0], rel=0.1) and losses[1][-1] < losses[1][0] / 2
    assert trainer.graphs.replayed == STEPS - 3 and trainer.graphed_update.replayed == STEPS - 2


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*runs on stock torch")
@pytest.mark.parametrize(("backend", "recipe"), [("triton", BLOCKS), ("auto", RECIPES["sr_ste"])])
def test_the_other_back_ends_in_graphs(backend, recipe):
    torch.compiler.reset()
    site = SimpleNamespace(gpu=gpu.find(torch.device("cuda", 0)), backend=backend)
    (ours, _), (eager, _) = (mlp_on(site, compile, recipe) for compile in (CUDA_GRAPHS, False))
    assert_alike(steps_of(ours, points(ours)), steps_of(eager, points(eager)))
    assert ours.graphs.replayed == STEPS - 3


@SLOW
def test_a_run_evaluates_between_replays_and_says_what_it_did(site, graphs, capsys):
    options = *TINY, f"backend={site.backend}", "trainer.device=auto", "trainer.log_every=1"
    # The host's dense rival would only compile the same again.
    races = f"trainer.compare_dense={graphs is None}"
    run = wb.train(*options, races, "trainer.eval_every=1", f"trainer.compile={CUDA_GRAPHS}")
    assert run.summary["cuda_graphs"] == {
        **{"passes": 6, "replayed": 3, "graphs": 2},
        **{"updates": 6, "updates_replayed": 4, "updates_eager_because": None},
    }
    assert "replayed in 3 of 6 passes; the update in 4 of 6 steps" in capsys.readouterr().out
    eager = wb.train(*options, "trainer.eval_every=1")
    assert "cuda_graphs" not in eager.summary
    for name in ("train/loss", "eval/loss"):
        ours, theirs = ([row[name] for row in own.history] for own in (run, eager))
        assert ours == pytest.approx(theirs, rel=0.01)


@pytest.fixture
def on_the_host(pretend, monkeypatch):
    site = SimpleNamespace(gpu=pretend("sm_100", compiler=False), backend="cusparselt")
    return site, HostGraphs(site.gpu, monkeypatch)


@pytest.mark.parametrize("recipe", ["sr_ste", pytest.param("mvue", marks=SLOW)])
def test_each_pass_packs_for_itself_and_keeps_nothing(on_the_host, monkeypatch, recipe):
    """A replay runs no Python, so it could neither fill a cache nor notice that one is stale."""
    site, graphs = on_the_host
    trainer, _ = mlp_on(site, CUDA_GRAPHS, RECIPES[recipe], accumulate=2)
    first, second = points(trainer, 2)
    graphs.leaks = []
    trainer.train_step(first)
    assert graphs.leaks == []
    graphs.leaks, packs, compress = None, [], torch._cslt_compress
    monkeypatch.setattr(
        torch, "_cslt_compress", lambda own: packs.append(trainer.graphs.passes) or compress(own)
    )
    trainer.train_step(second)
    assert packs.count(3) == packs.count(4) > 0


@SLOW
def test_block_products_keep_nothing_either(on_the_host):
    site, graphs = on_the_host
    site.backend, graphs.leaks = "triton", []
    trainer, sparsifier = mlp_on(site, CUDA_GRAPHS, BLOCKS, precision="fp16")
    steps_of(trainer, points(trainer, 3))
    assert graphs.leaks == [] and "triton" in {own.backend for own in sparsifier.report().values()}


@SLOW
def test_a_backward_rule_keeps_its_addresses(on_the_host):
    both = {"method": wb.methods.BiMask(candidates=2, mvue=True), "pattern": "2:4"}
    trainer, sparsifier = mlp_on(on_the_host[0], CUDA_GRAPHS, both)
    (_, layer), seen = sparsifier._layers.values(), []
    trainer.model.head.weight.register_post_accumulate_grad_hook(
        lambda _: seen.append((layer.backward.mask, layer.backward.seed))
    )
    steps_of(trainer, points(trainer, 4))
    assert len({(mask.data_ptr(), seed.data_ptr()) for mask, seed in seen[1:]}) == 1


def test_it_warns_once_if_torch_replays_nothing(pretend, monkeypatch):
    site = SimpleNamespace(gpu=pretend("sm_100", compiler=False), backend="cusparselt")
    HostGraphs(site.gpu, monkeypatch)
    monkeypatch.setattr(torch, "compile", lambda module, **options: module)
    trainer, _ = mlp_on(site, "cudagraphs", {"method": "dense"})
    with pytest.warns(wb.WorkbenchWarning, match="replayed none in 20 passes") as caught:
        steps_of(trainer, points(trainer, 45))
    ours = [own for own in caught if own.category is wb.WorkbenchWarning]
    assert len(ours) == 1 and trainer.graphs.replayed == 0


def test_what_cannot_be_recorded_is_refused(pretend):
    model, cpu = MLP(8, 2), Hardware(torch.device("cpu"), "fp32")
    parts = model, torch.optim.SGD(model.parameters()), Classification()
    assert Trainer(*parts, cpu, clipped(compile="cudagraphs")).graphs is None
    with pytest.raises(wb.InputError, match="has no GPU. Use trainer.compile=true"):
        Trainer(*parts, cpu, clipped(compile=CUDA_GRAPHS))
    with pytest.raises(wb.InputError, match="for one process, not 2"):
        Trainer(
            *parts, GpuHardware(pretend("sm_80"), "bf16"), clipped(compile=CUDA_GRAPHS), Ranks(0, 2)
        )
