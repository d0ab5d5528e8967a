"""Small models, and the masked model made by hand."""

import copy
from itertools import pairwise

import torch
from torch import nn


class Net(nn.Module):
    """`forward(net, *inputs)` over the modules and attributes given by keyword."""

    def __init__(self, forward, **members):
        super().__init__()
        self.function = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mlp(*widths, bias=True, activation=nn.ReLU):
    layers = [nn.Linear(a, b, bias=bias) for a, b in pairwise(widths)]
    return nn.Sequential(*[part for layer in layers for part in (layer, activation())][:-1])


def seasoned(model):
    """In evaluation, with norms that are not the identity."""
    for module in model.modules():
        if "Norm" in type(module).__name__:
            for tensor in (*module.parameters(), *module.buffers()):
                if tensor.is_floating_point():
                    tensor.data.uniform_(0.5, 1.5)
    return model.eval()


@torch.no_grad()
def masked(model, keep):
    """A copy whose other outputs have zeros for weights, and if recurrent for biases too."""
    model = copy.deepcopy(model)
    for name, kept in keep.items():
        layer = model.get_submodule(name)
        if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
            gone = [i for i in range(layer.hidden_size) if i not in kept]
            for tensor in layer.parameters():
                tensor.unflatten(0, (-1, layer.hidden_size))[:, gone] = 0
        elif getattr(layer, "transposed", False):
            each = layer.weight.shape[1]
            for i in set(range(layer.out_channels)) - set(kept):
                layer.weight.chunk(layer.groups)[i // each][:, i % each] = 0
        else:
            rows = layer.weight.T if isinstance(layer, nn.Embedding) else layer.weight
            rows[[i for i in range(len(rows)) if i not in kept]] = 0
    return model


def same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=1e-5)


def untouched(model, earlier):
    assert repr(model) == repr(earlier)
    torch.testing.assert_close(model.state_dict(), earlier.state_dict(), rtol=0, atol=0)
