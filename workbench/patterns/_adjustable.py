"""The patterns that take a sparsity: unstructured, blocks, channels and constant fan-in."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from workbench._errors import InputError, name_of, require_int, require_number
from workbench.patterns._ranking import kept_count, summable, take, top
from workbench.patterns._stack import LONGEST, from_rows, from_tiles, rows, tiles


@dataclass(frozen=True)
class WithSparsity:
    """With no `sparsity` it cannot choose a mask, and `holds` checks the structure alone."""

    sparsity: float | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.sparsity is not None:
            require_number("sparsity", self.sparsity, 0, 1)

    def at(self, sparsity: float | None) -> Self:
        """The same pattern at another `sparsity`."""
        return dataclasses.replace(self, sparsity=sparsity)

    def objection(self, outputs: int, reduction: int) -> str | None:
        return None

    def _removed(self) -> float:
        if self.sparsity is None:
            raise lacks_sparsity(self)
        return self.sparsity


def lacks_sparsity(pattern: object) -> InputError:
    return InputError(f"pattern '{pattern}' needs a sparsity: the share to remove, such as 0.9.")


@dataclass(frozen=True)
class Units(WithSparsity):
    """Keeps or removes whole units of weights, ranked by their mean score."""

    def _pool(self, scores: Tensor) -> Tensor:
        """The mean of each unit, as (units,)."""
        raise NotImplementedError

    def _sizes(self, stack: Tensor) -> int | Tensor:
        """How many weights every unit has, or each one."""
        raise NotImplementedError

    def _spread(self, units: Tensor, shape: torch.Size) -> Tensor:
        """Gives each weight its unit's value."""
        raise NotImplementedError

    def choose(self, scores: Tensor) -> Tensor:
        kept = take(self._pool(scores), self._sizes(scores), self._removed())
        return self._spread(kept, scores.shape)

    def holds(self, mask: Tensor) -> bool:
        used = self._pool(mask) > 0
        if not torch.equal(self._spread(used, mask.shape), mask):
            return False
        return self.sparsity is None or bool((self.choose(mask.byte()) >= mask).all())


@dataclass(frozen=True)
class Unstructured(Units):
    """Keeps the weights of the highest scores, wherever they are: "unstructured".

    Args:
        sparsity: The share of the weights to remove.

    Example:
        >>> wb.make_mask(torch.tensor([3, 1, 4, 2]), wb.patterns.Unstructured(sparsity=0.25))
        tensor([ True, False,  True,  True])
    """

    def __str__(self) -> str:
        return "unstructured"

    def _pool(self, scores: Tensor) -> Tensor:
        return rows(scores).flatten()

    def _sizes(self, stack: Tensor) -> int:
        return 1

    def _spread(self, units: Tensor, shape: torch.Size) -> Tensor:
        return from_rows(units, shape).reshape(shape)


@dataclass(frozen=True)
class Channel(Units):
    """Keeps or removes whole outputs, the rows of a Linear or a convolution's filters: "channel".

    Args:
        sparsity: The share of the outputs to remove. Those of the lowest mean score go.

    Example:
        >>> wb.make_mask(torch.tensor([[1, 4], [3, 3]]), wb.patterns.Channel(sparsity=0.5)).tolist()
        [[False, False], [True, True]]
    """

    def __str__(self) -> str:
        return "channel"

    def _pool(self, scores: Tensor) -> Tensor:
        return rows(scores).mean(1, dtype=summable(scores))

    def _sizes(self, stack: Tensor) -> int:
        return stack.shape[1:-2].numel() * stack.shape[-1]

    def _spread(self, units: Tensor, shape: torch.Size) -> Tensor:
        width = shape[1:-2].numel() * shape[-1]
        return from_rows(units[:, None].repeat(1, width), shape)


@dataclass(frozen=True)
class Block(Units):
    """Keeps or removes whole blocks, by their mean score: "block:4x4".

    Args:
        rows: The outputs in a block. Blocks at the edge of the matrix may be smaller.
        columns: The inputs in a block.
        sparsity: The share of the weights to remove.

    Example:
        >>> wb.make_mask(torch.tensor([1, 4, 3, 3]), wb.patterns.Block(1, 2, sparsity=0.5))
        tensor([False, False,  True,  True])
    """

    rows: int
    columns: int

    def __post_init__(self) -> None:
        super().__post_init__()
        for size in (self.rows, self.columns):
            require_int(f"each side in pattern '{self}'", size, most=LONGEST)

    def __str__(self) -> str:
        return f"block:{self.rows}x{self.columns}"

    def objection(self, outputs: int, reduction: int) -> str | None:
        if outputs <= self.rows and reduction <= self.columns:
            return f"it is no larger than one {self.rows}x{self.columns} block"
        return None

    def _sides(self, shape: torch.Size) -> tuple[int, int]:
        """So that a small matrix is not padded out to a huge block."""
        return max(1, min(self.rows, shape[-2])), max(1, min(self.columns, shape[-1]))

    def _pool(self, scores: Tensor) -> Tensor:
        sums = tiles(scores, *self._sides(scores.shape), 0).sum((-2, -1), dtype=summable(scores))
        return sums.flatten().div_(self._sizes(scores))

    def _sizes(self, stack: Tensor) -> int | Tensor:
        sides = list(zip(stack.shape[-2:], (self.rows, self.columns), strict=True))
        if not any(size % side for size, side in sides):
            return self.rows * self.columns
        heights, widths = (
            torch.arange(size, 0, -side, device=stack.device, dtype=torch.int32).clamp_(max=side)
            for size, side in sides
        )
        return heights.outer(widths).flatten().repeat(stack.shape[:-2].numel())

    def _spread(self, units: Tensor, shape: torch.Size) -> Tensor:
        grid = *shape[:-2], -(-shape[-2] // self.rows), -(-shape[-1] // self.columns)
        return from_tiles(units.view(*grid, 1, 1).expand(*grid, *self._sides(shape)), shape)


@dataclass(frozen=True)
class FanIn(WithSparsity):
    """Keeps the same number of weights for every output: "fan_in".

    A mask that leaves some outputs with no weight at all is legal too.

    Args:
        sparsity: The share of each output's weights to remove.

    Example:
        >>> wb.make_mask(torch.rand(3, 10), wb.patterns.FanIn(sparsity=0.8)).sum(1)
        tensor([2, 2, 2])
    """

    def __str__(self) -> str:
        return "fan_in"

    def choose(self, scores: Tensor) -> Tensor:
        matrix = rows(scores)
        return from_rows(top(matrix, kept_count(matrix.shape[1], self._removed())), scores.shape)

    def holds(self, mask: Tensor) -> bool:
        matrix = rows(mask)
        counts = torch.count_nonzero(matrix, 1)
        budget = len(matrix) * kept_count(matrix.shape[1], self.sparsity or 0)
        return len(counts[counts > 0].unique()) <= 1 and int(counts.sum()) <= budget


@dataclass(frozen=True)
class FromFunction(WithSparsity):
    """A user's `function(scores, sparsity)`, which returns a mask. Any mask is legal."""

    function: Callable[[Tensor, float], Tensor]

    def __str__(self) -> str:
        return name_of(self.function)

    def choose(self, scores: Tensor) -> Tensor:
        return self.function(scores, self._removed())

    def holds(self, mask: Tensor) -> bool:
        return True
