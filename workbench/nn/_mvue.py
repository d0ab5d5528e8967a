"""The unbiased 2:4 estimate of a gradient that has the least variance. Chmiel et al. 2023."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def estimate(groups: Tensor, draws: Tensor) -> Tensor:
    """groups: (count, 4, features). draws: (count, 1, features), uniform in [0, 1).

    Entry i stays with probability p = min(1, |a_i| / t), and becomes a_i / p. The threshold t makes
    the four add up to 2. Laid end to end they cover [0, 2), and the points `draw` and `draw + 1`
    pick two of them.
    """
    size = groups.abs()
    a, b, c, d = size.split(1, dim=1)
    # Summed, since the total less the largest would round to nothing beside a huge entry.
    three_smallest = a.minimum(b) + c.minimum(d) + a.maximum(b).minimum(c.maximum(d))
    threshold = three_smallest.minimum((a + b + c + d) / 2)
    raised = size.maximum(threshold)
    ends = size.div_(raised.clamp(min=torch.finfo(size.dtype).tiny))
    for place in range(1, 4):
        ends[:, place] += ends[:, place - 1]
    picked = ends.sub_(draws).ceil_().clamp_(0, 2)  # how many points lie before each end
    for place in range(3, 0, -1):
        picked[:, place] -= picked[:, place - 1]
    # A product, so that an overflow stays visible to GradScaler.
    return raised.copysign_(groups).mul_(picked.clamp_(max=1))


@torch.library.custom_op("workbench::mvue", mutates_args=())
def mvue(dy: Tensor, seed: Tensor) -> Tensor:
    """dy: (tokens, features). Keeps 2 of every 4 tokens, for each feature."""
    tokens, features = dy.shape
    wide = dy.to(torch.promote_types(dy.dtype, torch.float32))
    count = -(-tokens // 4)
    groups = (pad(wide, (0, 0, 0, -tokens % 4)) if tokens % 4 else wide).reshape(count, 4, features)
    generator = torch.Generator(dy.device).manual_seed(int(seed))
    draws = torch.rand(count, 1, features, generator=generator, device=dy.device)
    return estimate(groups, draws).flatten(0, 1)[:tokens].to(dy.dtype).contiguous()


mvue.register_fake(lambda dy, seed: dy.new_empty(dy.shape))


@torch.library.custom_op("workbench::next_seed", mutates_args=("counter",))
def next_seed(counter: Tensor) -> Tensor:
    """An operator, since a compiler would redo a plain copy in the backward pass, too late."""
    return counter.add_(1).clone()


next_seed.register_fake(lambda counter: counter.new_empty(()))
