"""A moving mask spoils an average of a compressed layer's values, and that is said."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn

import workbench as wb
from tests.sparsity.test_compressed import STEPS, started, train, twins
from workbench.nn import CompressedLinear


def a_model():
    return twins("unstructured", 0.75, sizes=(22, 6))[1]


def warnings_while(use, method="set"):
    after_step = use(model := a_model())
    optimizer, _ = started(model, method)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", wb.WorkbenchWarning)
        for step in range(STEPS):
            train(model, optimizer, [step])
            after_step()
    return [str(own.message) for own in caught if own.category is wb.WorkbenchWarning]


def swa(model):
    average = AveragedModel(model)
    return lambda: average.update_parameters(model)


def resumed_ema(model):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    average.load_state_dict(average.state_dict())
    return lambda: average.update_parameters(model)


def by_hand(model):
    average = copy.deepcopy(model).requires_grad_(False)
    return lambda: average[0].weight.data.lerp_(model[0].weight.data, 0.01)


@pytest.mark.parametrize("averaging", [swa, resumed_ema, by_hand])
def test_an_average_is_warned_of_once_and_only_if_the_mask_moves(averaging):
    [said] = warnings_while(averaging)
    assert "average will be wrong" in said and "to_dense()" in said
    assert not warnings_while(averaging, "static")


def teacher(model):
    twin = copy.deepcopy(model).bfloat16()
    return lambda: twin(torch.ones(2, 22, dtype=torch.bfloat16))


def best_so_far(model):
    twin = copy.deepcopy(model)
    return lambda: twin.load_state_dict(model.state_dict())


def baseline(model, assigned=False):
    twin = copy.deepcopy(model)
    if assigned:
        twin.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    return lambda: (train(twin, optimizer, [0]), optimizer.zero_grad())


def compiled(model):
    twin = copy.deepcopy(model)
    optimizer, run = started(twin, "static")[0], torch.compile(twin.forward, backend="aot_eager")
    return lambda: train(twin, optimizer, [0], run)


def redrawn(model):
    return copy.deepcopy(model)[0].reset_parameters


@pytest.mark.parametrize(
    "use", [teacher, best_so_far, baseline, lambda own: baseline(own, True), compiled, redrawn]
)
def test_other_copies_are_not_taken_for_averages(use):
    assert not warnings_while(use)


def test_an_average_begun_after_the_last_move_is_that_of_the_dense_weights():
    average, seen = AveragedModel(model := a_model()), []
    optimizer, sparsifier = started(model, "set")
    train(model, optimizer)
    sparsifier.finalize()
    for step in range(3):
        train(model, optimizer, [step])
        average.update_parameters(model)
        seen.append(model[0].to_dense().weight)
    torch.testing.assert_close(average.module[0].to_dense().weight, torch.stack(seen).mean(0))


def test_averaged_indices_are_refused_with_the_cause():
    layer = CompressedLinear(64, 64, sparsity=0.5)
    average = AveragedModel(layer, avg_fn=get_ema_avg_fn(0.9), use_buffers=True)
    average.update_parameters(layer), average.update_parameters(layer)
    with pytest.raises(wb.InputError, match="indices of a CompressedLinear.*use_buffers=True"):
        average(torch.ones(2, 64))


def test_a_copy_shares_nothing_and_is_not_kept_alive():
    layer, x = CompressedLinear(8, 8, sparsity=0.5), torch.randn(2, 8)
    nn.utils.parametrize.register_parametrization(layer, "bias", nn.Tanh())
    first, second = copy.deepcopy(nn.Sequential(layer, layer))
    assert first is second and torch.equal(first(x), layer(x))
    addresses = [{own.data_ptr() for own in m.state_dict().values()} for m in (first, layer)]
    assert addresses[0].isdisjoint(addresses[1])
    gone = weakref.ref(first)
    del first, second
    gc.collect()
    assert gone() is None
