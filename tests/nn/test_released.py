"""Models that the first release pickled whole still open, and compute the same."""

import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import workbench as wb
from tests.nn import released
from tests.processes import python
from workbench import _old_names

FILE = Path(__file__).parent / "stored/pickles-1.pt"
STORED = torch.load(FILE, weights_only=True)
MODELS, OTHERS = STORED["models"], STORED["others"]


def opened(stored):
    return pickle.loads(bytes(stored.tolist()))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_computes_the_same_on_the_kernel_and_can_be_pickled_again(name, monkeypatch):
    model, inputs = opened(MODELS[name]["pickle"]), MODELS[name]["inputs"]
    kernels, calls = wb.backends.load_cpu().layer_kernels, []
    multiply = kernels.multiply
    monkeypatch.setattr(kernels, "multiply", lambda *given: calls.append(1) or multiply(*given))
    for own in (model, pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(released.results(own, inputs), MODELS[name]["results"])
    assert calls or getattr(model, "backend", None) == "auto"  # for which these are too small


@pytest.mark.parametrize("name", ["subclass", "swapped subclass"])
def test_a_subclass_stays_one(name):
    assert isinstance(opened(MODELS[name]["pickle"]), released.OwnLinear)


def test_a_run_time_layer_keeps_its_slices_and_turns_back_into_a_stock_one():
    layer = opened(MODELS["SemiSparseLinear in slices"]["pickle"])
    layer(torch.ones(4, 8))
    assert "2 slices (2 reducing_dim)" in repr(layer)
    assert vars(layer.to_dense()).keys() == vars(nn.Linear(8, 4)).keys()


def test_a_sparse_tensor_a_report_and_the_base_of_a_method_open(products):
    tensor = opened(OTHERS["tensor"])
    assert torch.equal(tensor @ torch.eye(4), torch.eye(4)) and products
    assert opened(OTHERS["report"])["weight"].sparsity == 0.5
    assert opened(OTHERS["base of a method"]) is wb.methods.Method


def test_a_pickle_opens_before_the_library_is_imported():
    Path("model.pickle").write_bytes(bytes(MODELS["slices"]["pickle"].tolist()))
    script = "import pickle; print(pickle.load(open('model.pickle', 'rb')).out_features)"
    assert python("-c", script).stdout.strip() == "4"


def test_the_old_names_are_just_those_that_pickles_hold():
    held = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            held.add((module.removeprefix("workbench."), name))
            return super().find_class(module, name)

    for stored in (*(own["pickle"] for own in MODELS.values()), *OTHERS.values()):
        Recorder(io.BytesIO(bytes(stored.tolist()))).load()
    listed = {(old, name) for old, (_, names) in _old_names.MOVED.items() for name in names}
    other_backends = ("auto", "cutlass", "cusparselt", "masked")
    assert listed - held == {("nn._sparsify", f"SemiSparseTensor_{b}") for b in other_backends}
