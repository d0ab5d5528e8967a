"""Small models of every kind whose pickle names our code, in the first release's public interface.

stored/pickles-1.pt is what `python -m tests.nn.released FILE` wrote with the package of commit
5872e33. It is never written again: a later release adds a file of its own.
"""

import pickle
import sys
import tempfile

import torch
from torch import nn

import workbench as wb

SLICES = {"mode": "reducing_dim", "factor": 2}
HOLDERS = []


class OwnLinear(nn.Linear):
    """A user's subclass."""


def sparsified(model, method="magnitude", **options):
    """Its Sparsifier still holds it, so it has our hooks too."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    HOLDERS.append(wb.sparsify(model, optimizer, method, backend="cpu", **options))
    return model


def swapped(model):
    return wb.nn.swap_linear_with_semi_sparse_linear(model, {"": wb.nn.SemiSparseLinear})


def loaded(model):
    with tempfile.TemporaryDirectory() as folder:
        wb.save_packed(wb.sparsify(model).finalize(), f"{folder}/packed")
        return wb.load_packed(f"{folder}/packed", model, backend="cpu")


def examples():
    """By name, a model and its arguments."""
    from transformers.pytorch_utils import Conv1D

    rows, images, tokens = torch.randn(4, 8), torch.randn(2, 4, 5, 5), torch.randint(8, (2, 4))
    gpt = wb.models.GPT(8, 4, width=8, depth=1, heads=2, activation="relu2_2to4")
    return {
        "SemiSparseLinear": (wb.nn.SemiSparseLinear(8, 4), rows),
        "SemiSparseLinear in slices": (wb.nn.SemiSparseLinear(8, 4, **SLICES), rows),
        "SemiSparseActivationLinear": (wb.nn.SemiSparseActivationLinear(8, 4), rows),
        "squared ReLU": (sparsified(gpt, exclude="*.down"), tokens),
        "subclass": (sparsified(OwnLinear(8, 4)), rows),
        "swapped subclass": (swapped(OwnLinear(8, 4)), rows),
        "Conv1D": (sparsified(Conv1D(4, 8)), rows),
        "convolution": (sparsified(nn.Conv2d(4, 4, 3)), images),
        "transposed convolution": (sparsified(nn.ConvTranspose2d(4, 4, 3)), images),
        "attention": (sparsified(nn.MultiheadAttention(8, 2)), rows, rows, rows),
        "slices": (sparsified(nn.Linear(8, 4), serialization=SLICES), rows),
        "memory budget": (sparsified(nn.Linear(8, 4), memory_budget="50%"), rows),
        "backward rule": (sparsified(nn.Linear(8, 4), "bi_mask"), rows),
        "packed": (loaded(nn.Linear(8, 4)), rows),
    }


def results(model, inputs):
    """The output, and the gradient of everything that has one."""
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    output = model(*inputs)
    output = output[0] if isinstance(output, tuple) else output
    leaves = [leaf for leaf in (*inputs, *model.parameters()) if leaf.requires_grad]
    return [output.detach(), *torch.autograd.grad(output.square().sum(), leaves)]


def as_bytes(thing):
    return torch.tensor(list(pickle.dumps(thing)), dtype=torch.uint8)


if __name__ == "__main__":
    from tests.nn import released  # so that a pickle finds OwnLinear there, and not in __main__

    torch.manual_seed(0)
    models = {
        name: {"pickle": as_bytes(model), "inputs": inputs, "results": results(model, inputs)}
        for name, (model, *inputs) in released.examples().items()
    }
    others = {
        "tensor": as_bytes(wb.nn.semi_structured_sparsify(torch.eye(4), backend="cpu")),
        "report": as_bytes(wb.sparsify(nn.Linear(8, 4)).report()),
        "base of a method": as_bytes(wb.methods.Method),  # which cloudpickle names
    }
    torch.save({"models": models, "others": others}, sys.argv[1])
