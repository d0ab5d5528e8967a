"""One call of a layer, with its back end chosen and its slices planned."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench._internals.torch import base, suggest_memory_format
from workbench.backends.cpu_layer_kernels import CpuLayerKernels
from workbench.backends.layer_kernels import Fixed, LayerKernels, bias_gradient
from workbench.native.conv_shape import ConvShape
from workbench.nn.arguments import Backward, OpArgs
from workbench.nn.modes import without_autocast
from workbench.nn.slicing.plan import WHOLE, SlicePlan
from workbench.nn.slicing.products import Sliced


@dataclass
class PreparedOp:
    """Speaks of the layer's input and output, also where it is a transposed convolution."""

    args: OpArgs
    shape: ConvShape
    kernels: LayerKernels
    plan: SlicePlan = WHOLE
    scratch: int = 0  # reckoned only if slices were asked for
    note: str | None = None  # why `auto` chose these kernels

    def __post_init__(self) -> None:
        self.is_direct = self.plan == WHOLE and self.args.pads_plainly
        # A whole matrix product on our CPU kernels needs nothing done around it: autocast leaves it
        # alone, and its result is laid out as it should be.
        ours = isinstance(self.kernels, CpuLayerKernels)
        self.is_plain = ours and self.is_direct and not self.shape.kernel

    def taken(self, weight: Tensor, x: Tensor) -> Tensor:
        """The weight as the products take it, which under autocast may be a copy."""
        as_it_is = self.kernels.casts_weight or weight.dtype == x.dtype
        return weight if as_it_is else weight.to(x.dtype)

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._across(self.args.transposed, x, weight, bias, memory_format(x, weight))

    def fixed_output(self, fixed: Fixed, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        with without_autocast(x.device):
            return _laid_out(fixed(self.shape, x, bias), memory_format(x, weight))

    def input_gradient(self, dy: Tensor, x: Tensor, weight: Tensor, backward: Backward) -> Tensor:
        form, seen = memory_format(x, weight), backward.seen_by_input(weight)
        return self._across(not self.args.transposed, dy, seen, None, form)

    def weight_gradient(self, dy: Tensor, x: Tensor, weight: Tensor, backward: Backward) -> Tensor:
        shape, form, kept, seed = self.shape, memory_format(weight), backward.kept, backward.seed
        with without_autocast(x.device):
            if seed is not None and self.is_direct and not self.args.transposed:
                return _laid_out(self.kernels.drawn_gradient(shape, dy, x, seed), form)
            dy = dy if seed is None else self.kernels.estimated(dy, seed)
            dy, x = (x, dy) if self.args.transposed else (dy, x)
            if not self.is_direct:
                return self._sliced.weight_gradient(dy, x, kept, empty(weight.shape, weight, form))
            kept = kept if seed is None else None
            return _laid_out(self.kernels.weight_gradient(shape, dy, x, kept), form)

    def parameter_gradients(
        self, dy: Tensor, x: Tensor, weight: Tensor, backward: Backward, of_bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The weight's and the bias's, in one pass over dy where that can be."""
        shape, kept, exact = self.shape, backward.kept, self.is_direct and backward.seed is None
        is_matrix = weight.is_cpu and weight.ndim == 2
        if exact and is_matrix and not weight.is_contiguous() and weight.T.is_contiguous():
            # The weight lies transposed, as Hugging Face's does, and its gradient can too.
            shape = shape._replace(inputs=shape.outputs, outputs=shape.inputs)
            kept = None if kept is None else kept.T
            with without_autocast(x.device):
                dweight = self.kernels.weight_gradient(shape, x, dy, kept).T
        elif exact and of_bias and not self.args.transposed:
            with without_autocast(x.device):
                dweight, dbias = self.kernels.with_bias_gradient(shape, dy, x, kept)
                return _laid_out(dweight, memory_format(weight)), dbias
        else:
            dweight = self.weight_gradient(dy, x, weight, backward)
        return dweight, bias_gradient(dy) if of_bias else None

    def _across(
        self, back: bool, x: Tensor, weight: Tensor, bias: Tensor | None, form: torch.memory_format
    ) -> Tensor:
        product = self.kernels.back if back else self.kernels.forward
        if self.is_plain:
            return product(self.shape, x, weight, bias)
        with without_autocast(x.device):
            if self.is_direct:
                return _laid_out(product(self.shape, x, weight, bias), form)
            result = empty(self.shape.input_shape if back else self.shape.output_shape, x, form)
            return (self._sliced.back if back else self._sliced.forward)(x, weight, bias, result)

    @functools.cached_property
    def _sliced(self) -> Sliced:
        return Sliced(self.kernels, self.shape, self.args, self.plan)


def memory_format(*tensors: Tensor) -> torch.memory_format:
    """torch's rule for a convolution's result: channels last if any operand is."""
    for tensor in tensors if tensors[0].ndim > 3 else ():
        if (form := suggest_memory_format(tensor)) != torch.contiguous_format:
            return form
    return torch.contiguous_format


def empty(sizes: tuple[int, ...], like: Tensor, form: torch.memory_format) -> Tensor:
    return torch.empty(sizes, dtype=like.dtype, device=like.device, memory_format=form)


@functools.lru_cache(maxsize=1024)
def _strides(sizes: tuple[int, ...], form: torch.memory_format) -> tuple[int, ...]:
    return torch.empty(sizes, device="meta", memory_format=form).stride()


def _laid_out(tensor: Tensor, form: torch.memory_format) -> Tensor:
    """With exactly the strides of `empty`. Never a view, which cannot be changed in place."""
    if tensor.stride() != _strides(tensor.shape, form):
        return empty(tensor.shape, tensor, form).copy_(tensor)
    return tensor if base(tensor) is None else tensor.detach()
