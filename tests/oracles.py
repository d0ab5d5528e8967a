"""Answers worked out with none of the library's code."""

import math

import torch
from torch import nn


def greedy_mask(scores, n=2, m=4, transposable=False):
    """One entry at a time, from the highest score down; NaN first, and then the lowest index."""
    values = scores.tolist()
    rows, columns = scores.shape
    entries = [(r, c) for r in range(rows) for c in range(columns)]
    entries.sort(key=lambda e: (0, 0) if math.isnan(v := values[e[0]][e[1]]) else (1, -v))
    in_row, in_column = {}, {}
    mask = [[False] * columns for _ in range(rows)]
    for r, c in entries:
        row, column = (r, c // m), (c, r // m)
        if in_row.get(row, 0) < n and (not transposable or in_column.get(column, 0) < n):
            mask[r][c] = True
            in_row[row], in_column[column] = in_row.get(row, 0) + 1, in_column.get(column, 0) + 1
    return torch.tensor(mask)


def highest(scores, count):
    """The mask of the `count` highest scores, by Python's stable sort."""
    values = scores.flatten().tolist()
    mask = torch.zeros(len(values), dtype=torch.bool)
    mask[sorted(range(len(values)), key=lambda i: -values[i])[:count]] = True
    return mask.view(scores.shape)


def magnitude_mask(weight, pattern="2:4t"):
    return greedy_mask(weight.detach().abs(), transposable=pattern.endswith("t"))


def pruned(weight, pattern="2:4t"):
    return weight.detach() * magnitude_mask(weight, pattern)


def integers(*shape, most=4):
    """Values whose sums and products are exact in fp32."""
    return torch.randint(-most, most + 1, shape).float()


def mlp(*widths):
    layers = [nn.Linear(widths[0], widths[1])]
    for index in range(1, len(widths) - 1):
        layers += [nn.Tanh(), nn.Linear(widths[index], widths[index + 1])]
    return nn.Sequential(*layers)


def textbook_sr_ste(model, optimizer, names, loss_of, steps, decay, pattern):
    """Zhou et al. 2021 as it is usually written: the Parameters stay dense throughout.

    loss_of(forward, step) gives the loss. Returns the final effective weights.
    """
    weights = {name: model.get_parameter(name) for name in names}
    for step in range(steps):
        masks = {name: magnitude_mask(w, pattern) for name, w in weights.items()}
        through = {k: (w * masks[k]).detach() + (w - w.detach()) for k, w in weights.items()}
        optimizer.zero_grad()
        loss_of(lambda *x, p=through: torch.func.functional_call(model, p, x), step).backward()
        for name, weight in weights.items():
            weight.grad += decay * ~masks[name] * weight.detach()
        optimizer.step()
    return {name: pruned(weight, pattern) for name, weight in weights.items()}


def train(model, optimizer, steps, x):
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
