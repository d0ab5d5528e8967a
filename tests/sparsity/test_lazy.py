"""What a method sees of a compressed layer behaves as an ordinary tensor does."""

import copy
import random

import pytest
import torch

import workbench as wb
from workbench import backends
from workbench.sparsity.compressed import matrices
from workbench.sparsity.compressed.lazy import LazyMatrix
from workbench.sparsity.compressed.matrices import Scattered, Sliced, Space

CPU = torch.device("cpu")
# Of two matrices `a` and `b`, and of ordinary tensors: a `row`, a `column` and a `real` matrix.
IN_SLICES = """
    a.abs(); a + b; a * b; a - 2 * b; a / b; a // 2; a**2; 1 - a; a.sign(); a.nan_to_num()
    a > b; ~(a > 0); (a > 0) & (b < 0); torch.where(a > 0, a, b); torch.maximum(a, b)
    a.clamp(a.min(), b.max()); a.masked_fill(b > 0, a.sum()); torch.lerp(a, b, 0.5)
    a.double(); a.bool(); a.long(); a.to(b); a.clone(); a.detach(); copy.deepcopy(a)
    torch.zeros_like(a); torch.full_like(a, 2); a.flatten().clone().view_as(b)
    a * row; column + a; a * torch.tensor([2.0]).double(); a - a.amax(1, keepdim=True)
    a.abs_(); a.add_(b); a.mul_(row); a.copy_(b); a.copy_(row); a.zero_(); a.fill_(2)
    a.masked_fill_(b > 0, 1); a.view(-1).mul_(2); row.add_(1); column.neg_()
    a.sum(); a.mean(); a.any(); a.all(); a.count_nonzero()
    a.sum(1); a.mean(-1); a.amin(1); a.any(1); a.count_nonzero(1); a.sum(1, dtype=torch.float64)
    torch.equal(a, b); torch.equal(a, a.clone()); a.equal(a.double()); a.equal(row)
    wb.methods.top(a, 3); wb.methods.top(a.abs().flatten(), 11).view_as(b)
"""
WHOLE = """
    a * real; real.add_(a); a.copy_(real); torch.equal(real, a); torch.add(a, 1, out=b)
    a.T.T; a[1].zero_(); a.__setitem__(b > 0, 4); a[b > 0]; a.sum(0); a.argmax(); a.norm()
"""


def listed(text):
    return [own.strip() for line in text.strip().splitlines() for own in line.split(";")]


def scopes(seed, budget, shape=(7, 9)):
    """The same operands twice: ordinary, and lazy."""
    torch.manual_seed(seed)
    space = Space("w", shape, CPU, budget, backends.resolve("cpu", CPU))
    numbers = torch.randint(-3, 4, (4, *shape)).float()
    ordinary = [own.where(torch.rand(shape) < 0.3, 0) for own in numbers[:2]]
    kept = (own.flatten().nonzero()[:, 0] for own in ordinary)
    lazy = [Scattered.of(space, at, own.take(at)) for own, at in zip(ordinary, kept, strict=True)]
    ordinary.append(numbers[2].clone())
    lazy.append(Sliced.of(space, numbers[2]))
    others = {"row": numbers[3, 0], "column": numbers[3, :, :1], "real": numbers[3]}
    return [
        (own, {name: tensor.clone() for name, tensor in others.items()})
        for own in (ordinary, [*map(LazyMatrix, lazy)])
    ]


def evaluated(expression, scope, a, b):
    pool, others = scope
    names = {"torch": torch, "copy": copy, "wb": wb, "a": pool[a], "b": pool[b], **others}
    result = eval(expression, names)
    if getattr(result, "shape", None) == pool[0].shape:
        pool.append(result)
    return result


def seen(own):
    """Looking must not make it real."""
    return matrices.whole(own.memory.matrix).view(own.shape) if type(own) is LazyMatrix else own


def assert_alike(found, expected, program):
    torch.testing.assert_close(
        [*map(seen, found)], expected, equal_nan=True, msg=lambda said: f"{program}: {said}"
    )


@pytest.mark.parametrize("expression", listed(IN_SLICES))
def test_these_need_no_whole_matrix(expression):
    for a, b in [(0, 1), (1, 2), (2, 0)]:
        expected, found = (evaluated(expression, scope, a, b) for scope in scopes(0, budget=100))
        assert_alike([found], [expected], expression)


def test_the_others_are_refused_past_the_budget():
    for expression in listed(WHOLE):
        with pytest.raises(wb.InputError, match="needs all of w at once"):
            evaluated(expression, scopes(0, budget=100)[1], 0, 1)


def test_a_full_row_takes_nothing_from_an_infinite_fill():
    space = Space("w", (2, 2), CPU, 100, backends.MASKED)
    weight = LazyMatrix(Scattered.of(space, torch.arange(3), torch.tensor([2.0, 4.0, 8.0])))
    assert weight.log2().sum(1).tolist() == [3, -torch.inf]


@pytest.mark.parametrize("shape", [(7, 9), (1, 9), (7, 1)])
def test_random_programs_give_what_torch_gives_and_write_where_it_writes(shape):
    expressions, done = listed(IN_SLICES) + listed(WHOLE), 0
    for seed in range(150):
        draw, (ordinary, lazy), program = random.Random(seed), scopes(seed, 1300, shape), []
        for _ in range(6):
            expression, (a, b) = draw.choice(expressions), draw.choices(range(len(lazy[0])), k=2)
            program.append((expression, a, b))
            try:
                expected = evaluated(expression, ordinary, a, b)
            except (RuntimeError, IndexError):  # torch refuses these dtypes, or this shape
                break
            found, done = evaluated(expression, lazy, a, b), done + 1
            assert_alike([found, *lazy[0]], [expected, *ordinary[0]], program)
    assert done > 750
