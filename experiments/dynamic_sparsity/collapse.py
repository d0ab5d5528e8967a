"""Why RigL can fall to chance at a high learning rate. README.md reads the table that this prints.

The training is plain torch, so that no fault of the library's can be the cause.
"""

import math
import statistics
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import workbench as wb

SPARSITY, RATE, MOMENTUM, BATCH, SEEDS = 0.98, 0.3, 0.9, 128, 5
STEPS, WARMUP, LOOK_AT, STOP = 3600, 180, 200, 500  # only the run's start is trained
CASES = {  # steps between updates, what grows, and the norm that gradients are clipped to
    "static": (STEPS, "random", math.inf),
    "SET, every 25": (25, "random", math.inf),
    "RigL, every 100": (100, "gradient", math.inf),
    "RigL, every 25": (25, "gradient", math.inf),
    "RigL, every 25, clipped": (25, "gradient", 1.0),
}


def largest(scores: Tensor, count: int) -> Tensor:
    mask = torch.zeros(scores.numel(), dtype=torch.bool)
    mask[scores.flatten().topk(count).indices] = True
    return mask.view_as(scores)


@torch.no_grad()
def move(weight: Tensor, mask: Tensor, momentum: Tensor, growth: Tensor, share: float) -> None:
    count = int(mask.sum())
    kept = largest(weight.abs().masked_fill(~mask, -1), count - int(share * count))
    mask.copy_(largest(growth.masked_fill(kept, math.inf), count))
    weight *= mask
    momentum *= mask


def run(data: wb.data.FashionMNIST, seed: int, every: int, grow: str, clip: float) -> list[float]:
    torch.manual_seed(seed)
    first, second = nn.Linear(784, 300), nn.Linear(300, 100)
    model = nn.Sequential(nn.Flatten(), first, nn.ReLU(), second, nn.ReLU(), nn.Linear(100, 10))
    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM, weight_decay=5e-5)
    masks = {}
    for weight in (first.weight, second.weight):
        masks[weight] = largest(torch.rand_like(weight), round((1 - SPARSITY) * weight.numel()))
        weight.detach().mul_(masks[weight])
    losses = []
    for step in range(1, STOP + 1):
        fallen = max(0, step - WARMUP) / (STEPS - WARMUP)
        rate = RATE * min(1, step / WARMUP) * (1 + math.cos(math.pi * fallen)) / 2
        optimizer.param_groups[0]["lr"] = rate
        images, labels = data.training_batch(step, BATCH, seed)
        optimizer.zero_grad()
        (loss := cross_entropy(model(images), labels)).backward()
        losses.append(loss.item())
        dense = {weight: weight.grad.abs() for weight in masks}
        for weight, mask in masks.items():
            weight.grad *= mask
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        for weight, mask in masks.items() if step % every == 0 else ():
            growth = dense[weight] if grow == "gradient" else torch.rand_like(weight)
            share = 0.3 * (1 + math.cos(math.pi * step / (0.75 * STEPS))) / 2
            move(weight, mask, optimizer.state[weight]["momentum_buffer"], growth, share)
        if step == LOOK_AT:
            fan_in = int(masks[first.weight].sum(1).max())
    images, labels = next(data.batches("eval", 5000))
    with torch.no_grad():
        firing = int((model[:3](images) > 0).any(0)[masks[first.weight].any(1)].sum())
        accuracy = 100 * (model(images).argmax(1) == labels).float().mean().item()
    return [fan_in, max(losses[100:]), firing, accuracy]


def table() -> Iterator[str]:
    data = wb.data.FashionMNIST()
    yield "| Case | Largest fan-in | Highest loss | Neurons that fire | Accuracy |"
    yield "|---|---|---|---|---|"
    for name, case in CASES.items():
        columns = zip(*(run(data, seed, *case) for seed in range(SEEDS)), strict=True)
        cells = (f"{statistics.median(c):.3g} ({min(c):.3g} to {max(c):.3g})" for c in columns)
        yield f"| {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    for line in table():
        print(line, flush=True)
