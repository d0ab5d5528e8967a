"""One short run of each method, in the public interface of the first release.

stored/methods-1.pt is what this script wrote with commit 5872e33 on PYTHONPATH. It is never written
again: a later release adds a file of its own.
"""

import pickle
import sys

import torch
from torch import nn

import workbench as wb

STEPS, STOP = 12, 7
SEMI_STRUCTURED = ("ste", "sr_ste", "s_ste", "step", "decaying", "bi_mask", "slope", "maskllm")


def loss_fn(model, batch):
    return (model(batch) - batch.tanh()).square().mean()


def setup(name, batches):
    model = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02, eps=1e-3)
    pattern = "fan_in" if name == "srigl" else "unstructured"
    mask = ("2:4",) if name in (*SEMI_STRUCTURED, "dense") else (pattern, 0.75)
    data = {"calibration": list(batches[:2]), "loss_fn": loss_fn}
    sparsifier = wb.sparsify(model, optimizer, name, *mask, total_steps=STEPS, **data)
    return model, optimizer, sparsifier


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        loss_fn(model, batch).backward()
        optimizer.step()


def record(name, batches):
    parts = model, optimizer, sparsifier = setup(name, batches)
    train(model, optimizer, batches[:STOP])
    optimizer.zero_grad()
    stored = {
        "checkpoint": pickle.loads(pickle.dumps([part.state_dict() for part in parts])),
        "pickle": torch.tensor(list(pickle.dumps(model)), dtype=torch.uint8),
        "output": model(batches[0]).detach(),
    }
    train(model, optimizer, batches[STOP:])
    return stored | {"final": model.state_dict(), "masks": sparsifier.masks()}


if __name__ == "__main__":
    from workbench.sparsity.methods import BY_NAME

    torch.manual_seed(0)
    inputs = torch.randn(STEPS, 16, 8)
    runs = {name: record(name, inputs) for name in BY_NAME}
    torch.save({"batches": inputs, "runs": runs}, sys.argv[1])
