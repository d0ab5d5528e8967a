"""Small models, and their exact bits."""

import torch
from torch import nn


def bits(model):
    """What must survive: each tensor's dtype, shape and bytes."""
    return {key: (t.dtype, t.shape, raw(t)) for key, t in model.state_dict().items()}


def raw(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(torch.uint8).numpy().tobytes()


def holding(**tensors):
    model = nn.Module()
    for name, tensor in tensors.items():
        model.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    return model


def mlp(hidden=32):
    return nn.Sequential(nn.Linear(16, hidden), nn.ReLU(), nn.Linear(hidden, 4))


class Tied(nn.Module):
    def __init__(self, tie=True):
        super().__init__()
        self.embedding = nn.Embedding(32, 16)
        self.hidden = nn.Linear(16, 16)
        self.head = nn.Linear(16, 32, bias=False)
        if tie:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.hidden(self.embedding(tokens)))


class EveryFeature(nn.Module):
    """Uses each part of the format. stored/format-1.safetensors holds it, filled and shrunk."""

    def __init__(self, rows=12):
        super().__init__()
        self.ragged = nn.Linear(21, rows)
        self.again = self.ragged
        self.transposed = nn.ConvTranspose1d(8, 4, 4, bias=False)
        self.register_buffer("phase", torch.zeros(2, dtype=torch.complex64))
        self.register_buffer("flags", torch.zeros(3, dtype=torch.bool))

    @torch.no_grad()
    def fill(self):
        for tensor in self.parameters():
            places = torch.arange(tensor.numel()).view(tensor.shape)
            tensor.copy_((places - 20.0) * (places % 5 == 1))  # which leaves -0.0 before 20
        self.phase.copy_(torch.tensor([1 + 2j, -3j]))
        self.flags[1] = True
        return self
