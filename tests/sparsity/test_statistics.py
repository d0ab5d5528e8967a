import math

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from tests.oracles import mlp, train


@pytest.mark.parametrize("backend", ["cpu", "masked"])
def test_all_of_them_on_eight_numbers(backend):
    model = nn.Linear(8, 1, bias=False)
    model.weight.data = torch.tensor([[4.0, -3, 2, 1, 1, 2, 3, -4]])
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    sparsifier = wb.sparsify(model, optimizer, "ste", backend=backend)
    model.weight.grad = torch.tensor([[0.0, 0, -3, 0, 0, 0, 0, 0]])  # 2 becomes 5, and displaces -3
    optimizer.step()
    expected = {
        "sparsity": 4 / 8,
        "effective_sparsity": 4 / 8,
        "flip_rate": 2 / 8,
        "first_overlap": 3 / 5,
        "ever_active": 5 / 8,
        "kept_magnitude": 16 / 23,
        "kept_energy": 66 / 81,
        "dead_neurons": 0,
        "collapsed_layers": 0,
        "groups/1010": 1 / 2,
        "groups/0011": 1 / 2,
        "group_entropy": 1,
        "theoretical_flops": 8,
        "theoretical_flops_share": 1 / 2,
    }
    assert sparsifier.stats() == {
        "mask/flip_interval": 1,
        **{f"{of}/{k}": v for k, v in expected.items() for of in ("mask", "layer/weight")},
    }


@pytest.mark.parametrize("backend", ["cpu", "masked"])
@pytest.mark.parametrize(("pattern", "width"), [("2:4", 4), ("1:16", 16), ("3:6t", 6), ("8:16", 4)])
def test_against_the_masks_of_a_whole_run(pattern, width, backend):
    model = nn.Sequential(nn.Linear(2100, 7), nn.Conv1d(18, 5, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    sparsifier = wb.sparsify(model, optimizer, "ste", pattern, backend=backend)
    history = []
    for step in range(4):
        for layer in model if step else ():
            layer.weight.grad = torch.randn_like(layer.weight)
        optimizer.step()
        history.append(torch.cat([mask.flatten() for mask in sparsifier.masks().values()]))
    first, *_, before, now = history
    size = torch.cat([weight.flatten() for weight in sparsifier.latent().values()]).abs()
    rows = [
        row for mask in sparsifier.masks().values() for row in mask.movedim(1, -1).flatten(0, -2)
    ]
    groups = [
        "".join(str(int(bit)) for bit in group.tolist())
        for row in rows
        for group in row.split(width)
        if len(group) == width
    ]
    expected = {
        "flip_rate": (before ^ now).sum() / len(now),
        "first_overlap": (first & now).sum() / (first | now).sum(),
        "ever_active": torch.stack(history).any(0).sum() / len(now),
        "kept_magnitude": size[now].sum() / size.sum(),
        "kept_energy": size[now].square().sum() / size.square().sum(),
        **{f"groups/{bits}": groups.count(bits) / len(groups) for bits in set(groups)},
    }
    stats = sparsifier.stats()
    assert {key: stats[f"mask/{key}"] for key in expected} == pytest.approx(
        {key: float(value) for key, value in expected.items()}, rel=1e-5
    )


def test_random_masks_come_out_at_chance():
    model = nn.Linear(256, 256)
    optimizer = torch.optim.SGD(model.parameters())
    sparsifier = wb.sparsify(model, optimizer, wb.methods.STE(score="random"))
    optimizer.step()
    stats = [
        sparsifier.stats()[f"mask/{k}"] for k in ("flip_rate", "first_overlap", "group_entropy")
    ]
    assert stats == pytest.approx([1 / 2, 1 / 3, math.log2(6)], abs=0.01)


def test_dense_phases_do_not_count_as_active():
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    sparsifier = wb.sparsify(model, optimizer, "acdc", total_steps=20)
    for _ in range(20):
        train(model, optimizer, 1, torch.randn(4, 8))
        assert sparsifier.stats()["mask/ever_active"] == 0.5


@pytest.mark.parametrize("backend", ["cpu", "masked"])
@pytest.mark.parametrize(("method", "kept"), [("gmp", (1, 1, 1)), ("dense", (1 / 4, 0.4, 16 / 30))])
def test_a_ramp_sets_out_from_the_full_mask_and_a_dense_run_has_its_targets(method, kept, backend):
    model = nn.Linear(4, 1)
    model.weight.data = torch.tensor([[1.0, -4, 2, 3]])
    optimizer = torch.optim.SGD(model.parameters())
    stats = wb.sparsify(
        model, optimizer, method, "unstructured", 0.75, total_steps=100, backend=backend
    ).stats()
    names = "ever_active", "kept_magnitude", "kept_energy"
    assert [stats[f"layer/weight/{name}"] for name in names] == pytest.approx(kept)
    assert stats[f"mask/groups/{'1111' if method == 'gmp' else '0100'}"] == 1
    assert (stats["mask/sparsity"], stats["mask/flip_rate"]) == (0, 0)


def on_a_path(model, x):
    """Brute force: the weights that carry gradient in a linear network of ones and zeros."""
    for parameter in model.parameters():
        parameter.data = (parameter != 0).double() * (parameter.ndim > 1)
    model(x.double()).sum().backward()
    return sum(int((p * p.grad).count_nonzero()) for p in model.parameters() if p.ndim > 1)


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        # Registered out of order: it is the calls that count.
        self.last, self.middle = nn.Linear(9, 4), nn.Linear(24, 9)
        self.convs = nn.Sequential(
            nn.Conv2d(3, 8, 1), nn.ReLU(), nn.AvgPool2d(2), nn.Conv2d(8, 6, 2, groups=2)
        )
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.last(torch.relu(self.middle(self.convs(x).relu().flatten(1))))


@pytest.mark.filterwarnings("ignore:.*no weight at all")
@pytest.mark.parametrize("seed", range(12))
def test_effective_sparsity_is_exact_for_a_chain(seed):
    model, exclude = Chain(), "middle" if seed == 0 else None
    sparsifier = wb.sparsify(
        model, None, "static", "unstructured", 0.7 + seed / 45, exclude=exclude, seed=seed
    )
    stats, size = sparsifier.stats(), sum(mask.numel() for mask in sparsifier.masks().values())
    assert model.calls == 0 and stats["mask/effective_sparsity"] > stats["mask/sparsity"]
    used = on_a_path(sparsifier.finalize(), torch.ones(1, 3, 6, 6))
    if exclude:
        used -= int(model.middle.weight.grad.count_nonzero())
    assert stats["mask/effective_sparsity"] == pytest.approx(1 - used / size)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.b(hidden := self.a(x)) + hidden


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp(4, 4, 4)

    def forward(self, x):
        return self.inner(x) if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("make", "used", "dead"),
    [(lambda: mlp(4, 4, 4), 16, 2), (Untraceable, 16, 2), (Residual, 20, 1)],
)
def test_dead_neurons(make, used, dead):
    model, first, second = make(), torch.ones(4, 4), torch.ones(4, 4)
    first[0], second[:, 1] = 0, 0  # neuron 0 hears nothing, and nobody hears neuron 1
    names = [name for name, p in model.named_parameters() if p.ndim == 2]
    stats = wb.sparsify(
        model, pattern="unstructured", masks=dict(zip(names, (first, second), strict=True))
    ).stats()
    assert (stats["mask/effective_sparsity"], stats["mask/dead_neurons"]) == (1 - used / 32, dead)


def test_a_collapsed_layer_cuts_every_path():
    model = mlp(8, 8, 8, 8)
    model[2].weight.data *= 1e-6
    with pytest.warns(wb.WorkbenchWarning, match="no weight at all: 2.weight"):
        stats = wb.sparsify(
            model, pattern="unstructured", sparsity=0.4, allocation="global"
        ).stats()
    assert stats["mask/collapsed_layers"] == stats["layer/2.weight/collapsed_layers"] == 1
    assert stats["mask/effective_sparsity"] == 1


def test_theoretical_flops_are_counted_on_the_example():
    model = nn.Sequential(
        nn.Conv2d(4, 8, 3), nn.ConvTranspose2d(8, 4, 2, 2), nn.Flatten(), nn.Linear(144, 4)
    )
    x = torch.randn(2, 4, 5, 5)
    with FlopCounterMode(display=False) as counter:
        model(x)
    stats = wb.sparsify(model, pattern="1:4", example_inputs=x, backend="cpu").stats()
    assert stats["mask/theoretical_flops"] == counter.get_total_flops() / 4
