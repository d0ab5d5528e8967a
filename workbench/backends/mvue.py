"""The unbiased 2:4 estimate of a gradient that has the least variance. Chmiel et al. 2023."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from workbench.native import gpu

# Those of kernels/cuda/draws.h.
_BITS = 24
_SEED_STEP, _STEP, _FIRST_FACTOR, _SECOND_FACTOR = (
    number - 2**64  # as an int64 holds it
    for number in (0xD1342543DE82EF95, 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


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


def draws_for(dy: Tensor, seed: Tensor) -> Tensor:
    """dy: (tokens, features). One number for every 4 tokens of each feature.

    Each is the group's number plus the feature's, modulo 1. Any two are then independent, which
    gives the estimate the mean and the covariance that it would have with a fresh number for each.
    """
    if gpu.serves(dy.device):
        return hashed_draws(dy, seed)
    generator, groups = torch.Generator(dy.device).manual_seed(int(seed)), -(-len(dy) // 4)
    own = torch.rand(
        groups + dy.shape[1], generator=generator, device=dy.device, dtype=torch.float32
    )
    return (own[:groups, None] + own[groups:]).frac_()


def hashed_draws(dy: Tensor, seed: Tensor, first_feature: int = 0) -> Tensor:
    """The same on a GPU, where a generator would take its seed from the host, and a CUDA graph
    would then replay the draws that it captured."""
    groups = -(-len(dy) // 4)
    count = 2 * max(groups, first_feature + dy.shape[1])
    state = torch.arange(1, count + 1, device=dy.device).mul_(_STEP)
    state += seed.to(dy.device) * _SEED_STEP
    state = (state ^ _shifted(state, 30)).mul_(_FIRST_FACTOR)
    state = (state ^ _shifted(state, 27)).mul_(_SECOND_FACTOR)
    own = _shifted(state, 64 - _BITS).int().view(-1, 2)
    sums = own[:groups, :1] + own[first_feature : first_feature + dy.shape[1], 1]
    return sums.bitwise_and_(2**_BITS - 1).float().div_(2**_BITS)


def _shifted(state: Tensor, bits: int) -> Tensor:
    """To the right, as an unsigned number would be."""
    return (state >> bits).bitwise_and_(2 ** (64 - bits) - 1)


def estimate_rows(dy: Tensor, draws: Tensor) -> Tensor:
    tokens, features = dy.shape
    wide = dy.to(torch.promote_types(dy.dtype, torch.float32))
    groups = (pad(wide, (0, 0, 0, -tokens % 4)) if tokens % 4 else wide).reshape(-1, 4, features)
    return estimate(groups, draws[:, None]).flatten(0, 1)[:tokens].to(dy.dtype).contiguous()
