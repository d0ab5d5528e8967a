"""A CompressedLinear's weight, among the layers of a Sparsifier."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench._errors import InputError
from workbench.backends.mask_counts import MaskCounts, Totals
from workbench.backends.masked import MaskedBackend
from workbench.native.memory import require_room
from workbench.nn.compressed import copies, masks
from workbench.nn.compressed.products import dense_backend
from workbench.nn.compressed.structure import Derived, checked
from workbench.nn.slicing.request import share_in_bytes
from workbench.patterns._protocol import is_adjustable
from workbench.sparsity.compressed import matrices, ranking
from workbench.sparsity.compressed.gradient import FactoredGradient
from workbench.sparsity.compressed.history import Moves
from workbench.sparsity.compressed.lazy import LazyMatrix, matrix_of
from workbench.sparsity.compressed.matrices import Scattered, Space
from workbench.sparsity.engine import optimizers, saved
from workbench.sparsity.engine.sparse_param import SparseParam
from workbench.sparsity.selection.candidates import Candidate

DEFAULT_BUDGET = 256 * 10**6  # bytes


class CompressedParam(SparseParam):
    """It is sparse from the start, has no latent weight, and is never exposed. Its mask lies in its
    module. A part is a vector like the parameter, and a stack is a `LazyMatrix`."""

    def __init__(self, candidate: Candidate, backend: MaskedBackend) -> None:
        super().__init__(candidate, backend)
        assert candidate.compressed is not None
        self.module = candidate.compressed
        self.sparse = self.history.begun = True
        self.history.chosen_at = 0
        self.gradient = FactoredGradient(self)
        self._moves = Moves()
        self.companion: Callable[[], Tensor | None] = lambda: None  # a part that moves along
        self._listed: tuple[Derived, weakref.ref[Tensor]] | None = None

    @property
    def space(self) -> Space:
        slicing, device = self.slicing, self.parameter.device
        budget = slicing and (
            slicing.budget or (slicing.share and share_in_bytes(slicing.share, device))
        )
        backend = dense_backend(self.parameter, self.module._backend)
        return Space(self.name, self.module._shape, device, budget or DEFAULT_BUDGET, backend)

    @property
    def positions(self) -> Tensor:
        """The same tensor for as long as anyone holds it, so that lists can be told to be equal."""
        derived = checked(self.module._where)
        own = self._listed[1]() if self._listed and self._listed[0] is derived else None
        if own is None:
            own = self.module._where.positions()
            self._listed = derived, weakref.ref(own)
        return own

    @property
    def mask(self) -> Tensor:  # type: ignore[override]
        return self.as_mask(self.positions)

    @property
    def can_rest(self) -> bool:
        return False

    def as_mask(self, positions: Tensor) -> Tensor:
        return LazyMatrix(Scattered.of(self.space, positions))

    def positions_in(self, mask: Tensor) -> Tensor:
        return matrices.where_true(matrix_of(mask, self.space))

    def whole(self, part: Tensor) -> Tensor:
        """At the user's own request, so the memory budget has no say."""
        matrix = matrix_of(self.stack(part), self.space)
        require_room(f"a dense copy of {self.name}", self.size * matrix.dtype.itemsize, self.device)
        return matrices.whole(matrix)

    def stack(self, part: Tensor) -> Tensor:
        if isinstance(part, LazyMatrix):
            return part
        positions = self.positions
        return LazyMatrix(Scattered.of(self.space, positions, part[: len(positions)].clone()))

    def unstack(self, stack: Tensor, spare: bool = False) -> Tensor:
        return self._padded(matrix_of(stack, self.space).at(self.positions))

    def dense(self) -> Tensor:
        return self.stack(self.weight)

    def choose(self, stack: Tensor, by_sign: bool = False) -> Tensor:
        scores = matrix_of(stack if by_sign else stack.abs(), self.space)
        return self.as_mask(ranking.choose(scores, self.pattern, len(self.parameter)))

    def drop(self, mask: Tensor, scores: Tensor, fraction: float) -> Tensor:
        ranked = self.positions_in(mask), matrix_of(scores, self.space)
        return self.as_mask(ranking.drop(*ranked, self.pattern, fraction))

    def grow(self, mask: Tensor, scores: Tensor, count: int) -> Tensor:
        ranked = self.positions_in(mask), matrix_of(scores, self.space)
        return self.as_mask(ranking.grow(*ranked, self.pattern, count, len(self.parameter)))

    def checked_mask(self, mask: Tensor, whose: str) -> Tensor | None:
        """Its positions, or None if it does not obey the pattern."""
        positions = self.positions_in(mask)
        if len(positions) > len(self.parameter):
            raise InputError(
                f"{whose} would keep {len(positions):,} weights of {self.name}, and that "
                f"CompressedLinear has room for {len(self.parameter):,}. It can move or lose "
                "weights, but cannot gain any."
            )
        return positions if masks.obeys(positions, self.pattern, self.space.shape) else None

    def move(self, mask: Tensor, values: Tensor | None) -> None:
        """To another mask. What is new starts from zero, as its optimizer state does."""
        before, after = self.positions, self.positions_in(mask)
        find = self.space.backend.find
        places, stays = find(after, before)
        new, left = masks.positions_of(~stays), masks.positions_of(~find(before, after)[1])
        if len(new) or len(left):
            copies.warn_of_averages(self.module)
        weight = self.weight[: len(before)].float().abs()
        lost = weight.index_select(0, left)
        sums = [(float(own.sum()), float(own.square().sum())) for own in (weight, lost)]
        self.history.kept_when_pruned = {
            name: (total - gone, total)
            for name, total, gone in zip(("kept_magnitude", "kept_energy"), *sums, strict=True)
        }
        dropped, grown = before.index_select(0, left), after.index_select(0, new)
        self._moves.note(self.space.shape, before, dropped, grown)
        self.history.note_choice(self.step)

        state = optimizers.entrywise_state(self.optimizer(), self.parameter)
        for name, own in [
            ("", self.weight),
            ("", self.grad),
            ("", self.companion()),
            *state.items(),
        ]:
            if own is not None:
                start = optimizers.first_value(self.optimizer(), self.parameter, name)
                own.copy_(self._padded(own.index_select(0, places).index_fill_(0, new, start)))
        self.module._place(after)
        if values is not None:
            self.weight.copy_(self.unstack(values))

    def _padded(self, values: Tensor) -> Tensor:
        spare = len(self.parameter) - len(values)
        return torch.nn.functional.pad(values, (0, spare)) if spare else values

    def mask_counts(self, width: int = 4, of_latent: bool = False) -> MaskCounts:
        where, (outputs, inputs) = self.module._where, self.space.shape
        checked(where)
        rows, columns = where.entry_rows(), where.entry_columns()
        values, kept = self.weight[: len(rows)].float().abs(), len(rows)
        present = masks.positions_of(values.bool())
        live_outputs, live_inputs = (
            torch.bincount(own.index_select(0, present), minlength=size).bool()
            for own, size in ((rows, outputs), (columns, inputs))
        )
        sums = [float(values.sum())] * 2 + [float(values.square().sum())] * 2
        totals = Totals(len(present), kept, self._moves.flips, *self._moves.counts(kept), *sums)
        groups = _count_groups(rows, columns, (outputs, inputs), width)
        return MaskCounts(totals, groups, live_outputs, live_inputs)

    @property
    def has_moved(self) -> bool:
        return bool(self._moves.bitmaps)

    def follow_parameter(self) -> None:
        pass

    def expose(self, decay: float = 0.0) -> None:
        pass

    def write(self, effective: Tensor | None) -> None:
        pass

    def release(self) -> None:
        self.gradient.want(False)

    def notice_load(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        history = self.history
        return {
            "pattern": str(self.target),
            "sparsity": float(self.pattern.sparsity),
            "shape": [*self.shape],
            "step": self.step,
            "sparse": True,
            "method": saved.copied(self.state, f"the method's state for {self.name}"),
            "moves": saved.copied(vars(self._moves)),
            "history": [
                history.chosen_at,
                history.interval,
                saved.copied(history.kept_when_pruned),
            ],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        history, self.step = self.history, state["step"]
        history.chosen_at, history.interval, history.kept_when_pruned = state["history"]
        self._moves = Moves(**saved.copied(state["moves"]))
        self.state = saved.moved(saved.copied(state["method"]), self.device)
        if is_adjustable(self.target):
            self.pattern = self.due = self.target.at(state["sparsity"])


def _count_groups(rows: Tensor, columns: Tensor, shape: masks.Shape, width: int) -> Tensor:
    """As `mask_counts.count_groups`."""
    across, groups = shape[1] // width, columns // width
    bits = (groups < across) * (1 << (width - 1 - columns % width))
    starts = torch.ones_like(rows, dtype=torch.bool)
    torch.logical_or(rows[1:] != rows[:-1], groups[1:] != groups[:-1], out=starts[1:])
    codes = torch.zeros_like(bits).scatter_add_(0, starts.cumsum(0).sub_(1), bits)
    counts = codes.bincount(minlength=2**width).cpu()
    counts[0] = shape[0] * across - counts[1:].sum()
    return counts
