"""What must hold for each method, under each pattern and for each kind of layer."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import mlp, train
from workbench.sparsity.methods import BY_NAME

NAMES = [name for name in BY_NAME if name != "dense"]
PATTERNS = {
    **dict.fromkeys(["2:4", "1:8", "2:4t", "4:2:8"]),
    **dict.fromkeys(["unstructured", "block:2x2", "fan_in", "channel"], 0.75),
}
SUITS = {
    "s_ste": ["2:4", "1:8", "unstructured", "fan_in"],
    "srigl": ["fan_in"],
    "str": ["unstructured"],
    "proxsparse": ["2:4"],
    **dict.fromkeys(["bi_mask", "slope", "maskllm"], ("2:4", "1:8", "2:4t")),
}
QUICKER = {
    "synflow": wb.methods.SynFlow(rounds=3),
    "str": wb.methods.STR(-2.5),
    "imp": wb.methods.IMP(rate=0.5),
    "bi_mask": wb.methods.BiMask(candidates=3, permute_every=5),
}
STEPS = 12


class Zoo(nn.Module):
    """Every kind of layer that is built in, with ragged sizes."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(16, 12, 3, padding=1, groups=2)
        self.norm = nn.BatchNorm1d(12)
        self.up = nn.ConvTranspose1d(12, 8, 2, stride=2, groups=2)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.lstm = nn.LSTM(8, 6, batch_first=True)
        self.gru = nn.GRU(6, 6, batch_first=True)
        self.head = nn.Linear(6, 16)

    def forward(self, x):
        x = self.up(self.norm(self.conv(x.mT))).mT
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return self.head(self.gru(self.lstm(x)[0])[0][:, ::2])


def loss_fn(model, batch):
    return (model(batch) - batch.tanh()).square().mean()


def mask_for(name, pattern):
    """STR takes no sparsity."""
    return pattern, None if name == "str" else PATTERNS[pattern]


def setup(name, pattern=None, make=lambda: mlp(16, 32, 16), steps=STEPS, eps=1e-8, **options):
    torch.manual_seed(0)
    model, batches = make(), torch.randn(steps, 8, 3, 16)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02, eps=eps)
    pattern = pattern or SUITS.get(name, ["2:4"])[0]
    options = {"calibration": list(batches[:2]), "loss_fn": loss_fn, "backend": "cpu", **options}
    method, mask = QUICKER.get(name, name), mask_for(name, pattern)
    sparsifier = wb.sparsify(model, optimizer, method, *mask, total_steps=steps, **options)

    def run(start=0, stop=steps):
        for batch in batches[start:stop]:
            optimizer.zero_grad()
            loss_fn(model, batch).backward()
            optimizer.step()

    return model, optimizer, sparsifier, run


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("name", NAMES)
def test_it_ends_at_the_target_or_says_that_the_pattern_makes_no_sense(name, pattern):
    if pattern not in SUITS.get(name, PATTERNS):
        with pytest.raises(
            wb.InputError, match=f"'{name}' makes no sense with pattern '{pattern}'"
        ):
            setup(name, pattern)
        return
    model, _, sparsifier, run = setup(name, pattern, allocation="uniform")
    run()
    if name == "str":  # whose target is what its thresholds come to
        for key, own in sparsifier.state_dict()["layers"].items():
            above = own["latent"].abs() > own["method"]["logit"].sigmoid()
            assert torch.equal(model.get_parameter(key) != 0, above) and not above.all()
        return
    target = wb.patterns.parse_pattern(pattern, PATTERNS[pattern]).sparsity
    for key, mask in sparsifier.masks().items():
        assert wb.check_mask(mask, pattern, PATTERNS[pattern])
        assert not model.get_parameter(key)[~mask].any()
        # A greedy tile may be under-full, and SRigL's neurons share their weights equally.
        slack = 0.06 if pattern == "2:4t" or name == "srigl" else 0
        assert target <= 1 - mask.float().mean() <= target + slack


@pytest.mark.parametrize("name", NAMES)
def test_it_learns(name):
    model, _, _, run = setup(name, steps=150)
    run()
    held_out = torch.randn(256, 16)
    assert loss_fn(model, held_out) < 0.4 * held_out.tanh().square().mean()


@pytest.mark.parametrize("name", NAMES)
def test_the_back_end_does_not_change_the_result(name):
    results = []
    for backend in ("cpu", "masked"):
        # Under a tiny eps, all that grows takes a first step of one size, and rounding breaks the
        # ties.
        model, _, sparsifier, run = setup(name, eps=1e-3, backend=backend)
        run()
        stats = {key: torch.tensor(value) for key, value in sparsifier.stats().items()}
        results.append((model.state_dict(), sparsifier.masks(), stats))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stop", [1, 7, 11])
@pytest.mark.parametrize("name", NAMES)
def test_a_resume_is_exact(name, stop):
    *first, run_first = setup(name)
    run_first(0, stop)
    torch.save([part.state_dict() for part in first], file := io.BytesIO())
    *second, run_second = setup(name)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for part, state in list(zip(second, saved, strict=True))[:: 1 if stop == 7 else -1]:
        part.load_state_dict(state)
    run_first(stop), run_second(stop)
    torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), atol=0, rtol=0)
    assert first[2].stats() == second[2].stats()


@pytest.mark.parametrize("name", NAMES)
def test_every_kind_of_layer(name):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*These keep the exact one")
        model, _, sparsifier, run = setup(name, make=Zoo)
    assert model.norm.num_batches_tracked == 0 and model.training
    run()
    masks = sparsifier.masks()
    assert len(masks) == 9 and sparsifier.stats()["mask/sparsity"] >= (
        0.2 if name == "str" else 0.4
    )
    by_hand, x = Zoo().eval(), torch.randn(2, 3, 16)
    by_hand.load_state_dict({k: t * masks.get(k, 1) for k, t in model.state_dict().items()})
    torch.testing.assert_close(model.eval()(x), by_hand(x))
    if name not in ("srigl", "str"):
        assert wb.check_mask(model.conv.weight) and wb.check_mask(model.lstm.weight_hh_l0)
        assert all(wb.check_mask(group.transpose(0, 1)) for group in model.up.weight.chunk(2))


@pytest.mark.parametrize("schedule", ["linear", "cubic", "one_shot", "cosine", "alternating"])
@pytest.mark.parametrize("allocation", ["erk", "global"])
@pytest.mark.parametrize(
    "name",
    [
        *("static", "gmp", "imp", "sr_ste", "s_ste", "rigl", "set", "snip", "wanda", "sparsegpt"),
        *("granet", "mest", "cht", "top_kast", "movement", "ria", "alps"),
    ],
)
def test_methods_schedules_and_allocations_compose(name, allocation, schedule):
    options = {"make": lambda: mlp(16, 24, 9, 16), "allocation": allocation, "schedule": schedule}
    _, _, sparsifier, run = setup(name, "unstructured", **options)
    run()
    assert sum(mask.sum() for mask in sparsifier.masks().values()) == 744 // 4


@pytest.mark.parametrize("name", NAMES)
def test_what_a_method_needs_is_asked_for_and_nothing_changes_without_it(name):
    at_once = ["magnitude", "static"]
    from_data = ["snip", "grasp", "synflow", "wanda", "sparsegpt", "maskllm"]
    from_data += ["ria", "alps", "proxsparse"]
    timeless = [*at_once, *from_data, "ste", "sr_ste", "s_ste", "bi_mask", "slope"]
    timeless += ["str", "top_kast"]
    for argument, refused in {
        "optimizer": name not in at_once + from_data,
        "total_steps": name not in timeless,
        "calibration": name in from_data,
        "loss_fn": name in ("snip", "grasp", "maskllm", "proxsparse"),
    }.items():
        model, pattern = mlp(16, 16), SUITS.get(name, ["2:4"])[0]
        before, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
        options = {"optimizer": optimizer, "total_steps": 20, "loss_fn": loss_fn}
        options |= {"calibration": [torch.randn(4, 16)], argument: None}
        method = (
            BY_NAME[name](steps=1) if name in ("maskllm", "proxsparse") else QUICKER.get(name, name)
        )
        options |= {"method": method, "pattern": pattern, "sparsity": mask_for(name, pattern)[1]}
        if not refused:
            assert wb.sparsify(model, **options).report()["0.weight"].pattern == pattern
            continue
        with pytest.raises(wb.InputError, match=argument):
            wb.sparsify(model, **options)
        assert torch.equal(model[0].weight, before[0].weight) and type(model[0]) is nn.Linear
        assert not optimizer._optimizer_step_pre_hooks and not optimizer.state


@pytest.mark.parametrize("name", NAMES)
def test_sixteen_bits_in_channels_last_from_inside_inference_mode(name):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(32, 8))
    model.to(torch.bfloat16, memory_format=torch.channels_last)
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(4, 8, 4, 4).bfloat16()
    pattern = {"srigl": "fan_in", "str": "unstructured"}.get(name, "2:4")
    mask = pattern, None if name == "str" else 0.5
    options = {"calibration": [x], "loss_fn": lambda model, x: model(x).sum(), "total_steps": 6}
    with torch.inference_mode():
        sparsifier = wb.sparsify(model, optimizer, QUICKER.get(name, name), *mask, **options)
    train(model, optimizer, 6, x)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))
    for key, own in sparsifier.masks().items():
        assert wb.check_mask(own, *mask) and not model.get_parameter(key)[~own].any()


@pytest.mark.parametrize("name", NAMES)
def test_finalize_leaves_a_stock_model_that_computes_the_same(name):
    model, _, sparsifier, run = setup(name)
    run()
    x = torch.randn(4, 16)
    before = copy.deepcopy(model)(x)
    torch.save(sparsifier.finalize(), file := io.BytesIO())
    assert b"workbench" not in file.getvalue()
    torch.testing.assert_close(model(x), before)


@pytest.mark.parametrize("name", ["static", "slope", "set", "rigl", "maskllm", "mest", "cht"])
def test_random_masks_follow_the_seed_and_leave_torchs_generator_alone(name):
    results = []
    for seed in (1, 1, 2):
        _, _, sparsifier, run = setup(name, seed=seed)
        run()
        results.append((sparsifier.masks()["0.weight"], torch.get_rng_state()))
    assert torch.equal(results[0][0], results[1][0])
    assert not torch.equal(results[0][0], results[2][0])
    assert torch.equal(results[0][1], results[2][1])
