"""`CompressedLinear`."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from workbench._errors import InputError, about, require_int, require_type
from workbench.native.memory import require_room
from workbench.nn.compressed import copies, masks, structure
from workbench.nn.compressed.op import compressed_linear
from workbench.nn.compressed.structure import MOST, Structure
from workbench.patterns import NM, Pattern, parse_pattern
from workbench.patterns._adjustable import lacks_sparsity
from workbench.patterns._parse import Spelling
from workbench.patterns._protocol import is_adjustable

_DRAWING_BYTES = 24  # for each entry, while the layer is being made


class CompressedLinear(nn.Module):
    """A Linear that stores only the weights that it keeps, and never holds the dense matrix.

    Its `weight` is the vector of the kept values, row by row, so gradients and optimizer state are
    as small. The buffers `offsets` and `columns` say where they lie. It starts from a random mask,
    and `wb.sparsify` can move that. See docs/sparse-storage.md.

    Args:
        in_features, out_features, bias: As for `torch.nn.Linear`.
        sparsity: The share of the weights that it does not store. N:M needs none.
        pattern: "unstructured", "fan_in", blocks such as "block:4x4", or N:M.
        device, dtype: As for `torch.nn.Linear`.

    Example:
        >>> layer = wb.nn.CompressedLinear(1000, 1000, sparsity=0.99)
        >>> layer.weight.shape, layer(torch.randn(8, 1000)).shape
        (torch.Size([10000]), torch.Size([8, 1000]))
    """

    offsets: Tensor
    columns: Tensor
    bias: nn.Parameter | None
    _backend = "auto"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        sparsity: float | None = None,
        pattern: Spelling = "unstructured",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        own = parse_pattern(pattern, sparsity)
        self._describe(in_features, out_features, own)
        if own.sparsity is None:
            raise lacks_sparsity(own)
        if not (room := masks.room_for(own, self._shape)):
            raise InputError(f"{self._called} would keep no weight at sparsity={own.sparsity}.")
        like = torch.empty(0, device=device, dtype=dtype)
        self._allocate(room, like)
        self.register_parameter(
            "bias", nn.Parameter(like.new_empty(out_features)) if bias else None
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws a new mask, and values as a Linear would for the inputs that each output keeps."""
        if self.weight.is_meta:
            return
        positions = masks.drawn(self.pattern, self._shape)[: len(self.weight)]
        self._place(positions.to(self.weight.device))
        del positions
        fan_ins = self.offsets.diff()
        bounds = fan_ins.clamp(min=1).to(self.weight.dtype).rsqrt()
        self.weight.zero_()[: self._where.kept].uniform_(-1, 1).mul_(
            bounds.repeat_interleave(fan_ins)
        )
        if self.bias is not None:
            self.bias.uniform_(-1, 1).mul_(bounds)

    @classmethod
    def from_dense(
        cls,
        linear: nn.Linear,
        *,
        sparsity: float | None = None,
        pattern: Spelling = "unstructured",
        mask: Tensor | None = None,
    ) -> Self:
        """A copy of a Linear that keeps its non-zero weights.

        Args:
            linear: It is left as it is.
            sparsity: If given, the largest weights are kept, as many as this allows.
            pattern: The pattern that the mask has, or is to have. N:M always keeps the largest.
            mask: The weights to keep, which may include zeros.
        """
        require_type("linear", linear, nn.Linear, "a torch.nn.Linear")
        if linear.weight.is_meta:
            raise InputError("the Linear is on the meta device, and so holds no values.")
        weight, own = linear.weight.detach(), parse_pattern(pattern, sparsity)
        masks.require_storable(own)
        if mask is None:
            mask = weight != 0 if own.sparsity is None else own.choose(weight.abs())
        if (mask := torch.as_tensor(mask, device=weight.device) != 0).shape != weight.shape:
            raise InputError(f"mask has shape {[*mask.shape]}, and the weight {[*weight.shape]}.")
        shape = linear.out_features, linear.in_features
        if not masks.obeys(positions := masks.positions_of(mask), own, shape):
            raise InputError(
                f"the weights to keep do not obey pattern '{own}'. Give a sparsity, to prune them."
            )
        room = len(positions) + masks.spare_for(own, shape)
        room = masks.room_for(own, shape) if isinstance(own, NM) else min(room, weight.numel())
        if is_adjustable(own) and own.sparsity is None:
            own = own.at(1 - len(positions) / weight.numel())
        values = nn.functional.pad(weight[mask], (0, room - len(positions)))
        layer = cls._of(Structure.of(positions, shape, room), values, own)
        layer.weight.requires_grad_(linear.weight.requires_grad)
        layer.bias = _copied(linear.bias)
        return layer.train(linear.training)

    def to_dense(self) -> nn.Linear:
        """A stock Linear that computes the same. It is refused if it would not fit in memory."""
        structure.checked(where := self._where)
        size = self.in_features * self.out_features * self.weight.itemsize
        require_room(f"a dense copy of {self._called}", size, self.weight.device)
        linear = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        weight = self.weight.new_zeros(self._shape)
        weight.view(-1)[where.positions()] = self.weight.detach()[: where.kept]
        linear.weight = nn.Parameter(weight, self.weight.requires_grad)
        linear.register_parameter("bias", _copied(self.bias))
        return linear.train(self.training)

    def forward(self, x: Tensor) -> Tensor:
        """x: (..., in_features). Returns (..., out_features)."""
        if x.ndim == 2:
            return compressed_linear(x, self.weight, self.bias, self._where, self._backend)
        if not x.ndim:
            raise InputError(f"a CompressedLinear of {self.in_features} inputs was given a number.")
        rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
        y = compressed_linear(rows, self.weight, self.bias, self._where, self._backend)
        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        own = f"pattern='{self.pattern}', sparsity={self.pattern.sparsity:.6g}"
        return f"{sizes}, bias={self.bias is not None}, {own}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(nn.Module.__getstate__(self), memo))
        copies.note_copy(self, twin)
        return twin

    @property
    def _shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    @property
    def _where(self) -> Structure:
        columns = self.columns
        if columns.ndim == 1:  # as in a state_dict, which functional_call puts in their place
            columns = columns.contiguous()[:, None].view(torch.uint8)
        return Structure(self.offsets, columns, self.in_features)

    @property
    def _called(self) -> str:
        return f"a {self.out_features:,} x {self.in_features:,} CompressedLinear"

    @classmethod
    def _of(cls, where: Structure, values: Tensor, pattern: Pattern) -> Self:
        """With no bias, and with these very tensors."""
        layer = cls.__new__(cls)
        nn.Module.__init__(layer)
        layer._describe(where.columns, where.shape[0], pattern)
        layer._hold(where, values)
        layer.register_parameter("bias", None)
        return layer

    def _describe(self, in_features: int, out_features: int, pattern: Pattern) -> None:
        for name, size in {"in_features": in_features, "out_features": out_features}.items():
            require_int(name, size)
            if size >= MOST:
                raise InputError(f"{name}={size:,} is past a CompressedLinear's 32-bit indices.")
        masks.require_storable(pattern)
        self.in_features, self.out_features = int(in_features), int(out_features)
        self.pattern = pattern
        if reason := pattern.objection(*self._shape):
            raise InputError(f"{self._called} cannot take pattern '{pattern}': {reason}.")

    def _allocate(self, room: int, like: Tensor) -> None:
        if not like.is_floating_point():
            raise InputError(f"dtype must be a floating-point type, not {like.dtype}.")
        width = structure.index_bytes(self.in_features)
        if room > MOST:
            raise InputError(
                f"{self._called} would keep {room:,} weights in "
                f"{room * (like.itemsize + width):,} bytes, and its 32-bit indices count "
                f"{MOST:,} at most. Raise the sparsity, or split the layer."
            )
        size = room * (like.itemsize + width + _DRAWING_BYTES) + _DRAWING_BYTES * self.out_features
        require_room(f"making {self._called} of {room:,} weights", size, like.device)
        offsets = like.new_zeros(self.out_features + 1, dtype=torch.int32)
        indices = like.new_zeros(room, width, dtype=torch.uint8)
        self._hold(Structure(offsets, indices, self.in_features), like.new_empty(room))

    def _hold(self, where: Structure, values: Tensor) -> None:
        self.weight = nn.Parameter(values)
        self.register_buffer("offsets", where.offsets)
        self.register_buffer("columns", where.indices)

    def _place(self, positions: Tensor) -> None:
        """Moves the mask, in place. The values are the caller's to move."""
        where = Structure.of(positions, self._shape, len(self.weight))
        self.offsets.copy_(where.offsets)
        self.columns.copy_(where.indices)
        structure.forget(self._where)
        copies.release(self)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}columns"] = self._where.stored()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        own = {"weight": self.weight, "offsets": self.offsets, "columns": self._where.stored()}
        given = {key: state_dict[prefix + key] for key in own if prefix + key in state_dict}
        with about(f"cannot load {prefix[:-1] or self._called}"):
            for key, tensor in given.items():
                require_type(key, tensor, Tensor, "a tensor")
                if tensor.shape != own[key].shape:
                    raise InputError(
                        f"its {key} has shape {[*tensor.shape]}, and the layer's "
                        f"{[*own[key].shape]}. Build the layer as the saved one was"
                        + (", or use from_dense." if tensor.ndim == 2 else ".")
                    )
            if given.keys() & {"offsets", "columns"}:
                offsets, indices = ((own | given)[key] for key in ("offsets", "columns"))
                if not indices.is_meta:
                    structure.check(offsets, indices, self.in_features)
                stored = offsets.int().contiguous(), structure.as_bytes(indices, self.in_features)
                pairs = zip(("offsets", "columns"), stored, strict=True)
                state_dict.update({prefix + key: tensor for key, tensor in pairs if key in given})
        structure.forget(self._where)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        copies.note_load(self)


def _copied(bias: Tensor | None) -> nn.Parameter | None:
    return None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)


def compressed_layers(model: nn.Module) -> dict[str, CompressedLinear]:
    """By the name of the weight, under each name that a layer has."""
    modules = model.named_modules(remove_duplicate=False)
    return {f"{n}.weight".lstrip("."): m for n, m in modules if isinstance(m, CompressedLinear)}
