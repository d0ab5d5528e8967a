"""A checkpoint of the model and the optimizer alone resumes exactly, or says that it does not."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import workbench as wb

STEPS = 12
SETTINGS = {
    "gmp": {"pattern": "unstructured", "sparsity": 0.8},
    "rigl": {"pattern": "unstructured", "sparsity": 0.8, "schedule": {"refresh_every": 2}},
    "sr_ste": {"pattern": "2:4"},
    "s_ste": {"pattern": "2:4"},
    "acdc": {"pattern": "unstructured", "sparsity": 0.5},
}


def fresh(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
    return model, torch.optim.AdamW(model.parameters(), 0.03)


def sparsify(model, optimizer, method, **others):
    options = SETTINGS[method] | {"total_steps": STEPS, "backend": "masked"} | others
    return wb.sparsify(model, optimizer, method, **options)


def train(model, optimizer, steps):
    for step in steps:
        x = torch.randn(8, 16, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def interrupted(method):
    """The checkpoint of step 5, the Sparsifier's own state then, and the weights at the end."""
    model, optimizer = fresh()
    sparsifier = sparsify(model, optimizer, method)
    train(model, optimizer, range(5))
    saved = stored([model.state_dict(), optimizer.state_dict(), sparsifier.state_dict()])
    train(model, optimizer, range(5, STEPS))
    return *saved, model.state_dict()


def assert_ends_at(model, optimizer, final):
    train(model, optimizer, range(5, STEPS))
    torch.testing.assert_close(model.state_dict(), final, rtol=0, atol=0)


@pytest.mark.parametrize("order", ["smo", "som", "mos", "oms"])
@pytest.mark.parametrize("method", SETTINGS)
def test_in_any_order(method, order):
    weights, moments, _, final = interrupted(method)
    model, optimizer = fresh(1)
    actions = {
        "s": lambda: sparsify(model, optimizer, method),
        "m": lambda: model.load_state_dict(weights),
        "o": lambda: optimizer.load_state_dict(moments),
    }
    for letter in order:
        actions[letter]()
    assert "sparsifier" not in optimizer.param_groups[0]
    assert_ends_at(model, optimizer, final)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_through_a_distributed_checkpoint():
    model, optimizer = fresh()
    sparsify(model, optimizer, "gmp")
    train(model, optimizer, range(5))
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id="saved")
    train(model, optimizer, range(5, STEPS))
    again, other = fresh(1)
    sparsify(again, other, "gmp")
    state = dict(zip("mo", get_state_dict(again, other), strict=True))
    dcp.load(state, checkpoint_id="saved")
    set_state_dict(again, other, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_ends_at(again, other, model.state_dict())


@pytest.mark.parametrize("own_first", [True, False])
def test_an_older_checkpoint_resumes_with_the_sparsifiers_own_state(own_first):
    weights, moments, own, final = interrupted("sr_ste")
    del moments["param_groups"][0]["sparsifier"]
    model, optimizer = fresh(1)
    sparsifier = sparsify(model, optimizer, "sr_ste")
    model.load_state_dict(weights)
    for holder, state in [(sparsifier, own), (optimizer, moments)][:: 1 if own_first else -1]:
        holder.load_state_dict(state)
    assert_ends_at(model, optimizer, final)


def test_and_without_it_says_so():
    weights, moments, *_ = interrupted("sr_ste")
    del moments["param_groups"][0]["sparsifier"]
    model, optimizer = fresh(1)
    sparsify(model, optimizer, "sr_ste")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    with pytest.warns(wb.WorkbenchWarning, match="holds no state of the Sparsifier"):
        train(model, optimizer, [5])


def test_resetting_the_momentum_leaves_the_masks_alone():
    model, optimizer = fresh()
    sparsifier = sparsify(model, optimizer, "gmp")
    start = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer, range(STEPS))
    optimizer.load_state_dict(start)
    with pytest.warns(wb.WorkbenchWarning, match="does not have the weights"):
        train(model, optimizer, [0])
    assert sparsifier.stats()["mask/sparsity"] == pytest.approx(0.8, abs=0.002)


@pytest.mark.parametrize(
    ("method", "options", "cause"),
    [
        ("rigl", {}, "of method 'gmp', and not 'rigl'"),
        ("gmp", {"sparsity": 0.9}, "at 90.0000% .* here, and was .* at 80.0000%"),
        ("gmp", {"exclude": "2"}, "2.weight is dense here"),
    ],
)
def test_other_settings_start_afresh_with_a_warning(method, options, cause):
    weights, moments, *_ = interrupted("gmp")
    model, optimizer = fresh(1)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    with pytest.warns(wb.WorkbenchWarning, match=cause):
        sparsifier = sparsify(model, optimizer, method, **options)
    assert {own["step"] for own in sparsifier.state_dict()["layers"].values()} == {0}


def test_so_do_weights_that_have_trained_since():
    weights, moments, *_ = interrupted("gmp")
    model, optimizer = fresh(1)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    train(model, optimizer, [5])
    with pytest.warns(wb.WorkbenchWarning, match="does not have the weights"):
        sparsify(model, optimizer, "gmp")


def test_a_newer_format_is_refused():
    _, moments, *_ = interrupted("gmp")
    moments["param_groups"][0]["sparsifier"][0]["format"] = 2
    model, optimizer = fresh()
    sparsify(model, optimizer, "gmp")
    with pytest.raises(wb.InputError, match="format 2"):
        optimizer.load_state_dict(moments)


def test_a_finalized_model_has_a_stock_optimizer():
    model, optimizer = fresh()
    stock = optimizer.state_dict()
    sparsify(model, optimizer, "gmp").finalize()
    assert optimizer.state_dict() == stock


def test_a_wrapper_that_hides_its_optimizer_is_refused():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner = inner

    model, optimizer = fresh()
    with pytest.raises(wb.InputError, match="a Wrapper takes no hooks"):
        wb.sparsify(model, Wrapper(optimizer))


def test_a_state_that_cannot_be_stored_does_not_stop_the_optimizers():
    def with_a_set(layer):
        layer.state["seen"] = set()
        return layer.choose(layer.weight.abs())

    model, optimizer = fresh()
    wb.sparsify(model, optimizer, with_a_set)
    with pytest.warns(wb.WorkbenchWarning, match="saved without the Sparsifier's"):
        assert "sparsifier" not in optimizer.state_dict()["param_groups"][0]
