"""What the first release stored under each method still opens, and goes on as it did there."""

import pickle
from pathlib import Path

import pytest
import torch

from tests.sparsity.methods import released

STORED = torch.load(Path(__file__).parents[1] / "stored/methods-1.pt", weights_only=True)
BATCHES, RUNS = STORED["batches"], STORED["runs"]


@pytest.mark.parametrize("name", RUNS)
def test_its_checkpoint_resumes(name):
    parts = model, optimizer, sparsifier = released.setup(name, BATCHES)
    for part, state in zip(parts, RUNS[name]["checkpoint"], strict=True):
        part.load_state_dict(state)
    released.train(model, optimizer, BATCHES[released.STOP :])
    torch.testing.assert_close(sparsifier.masks(), RUNS[name]["masks"])
    torch.testing.assert_close(model.state_dict(), RUNS[name]["final"])


@pytest.mark.parametrize("name", RUNS)
def test_its_pickled_model_computes_the_same(name):
    model = pickle.loads(bytes(RUNS[name]["pickle"].tolist()))
    torch.testing.assert_close(model(BATCHES[0]), RUNS[name]["output"])
