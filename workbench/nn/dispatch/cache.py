"""What passes between a Sparsifier and the modules that it has accelerated."""

from typing import Any

import torch
from torch import Tensor

from workbench.backends.layer_kernels import Fixed
from workbench.nn.dispatch.prepare import Choices, GradFlags, prepare
from workbench.nn.dispatch.prepared import Backward, PreparedOp
from workbench.nn.ops.arguments import OpArgs
from workbench.nn.slicing.plan import describe

_JOBS_KEPT = 32


class DispatchCache:
    """A deep copy or a pickle of a module has no Sparsifier, and so gets a blank one."""

    def __init__(self, parameter: Tensor | None = None, packs_once: bool = False) -> None:
        self.parameter, self.packs_once = parameter, packs_once
        self.mask: Tensor | None = None  # set while nobody will read `.grad` outside it
        self.job: PreparedOp | None = (
            None  # the largest outside a compiled graph, in training if any was
        )
        self.kind = ""  # the pattern and the rough sparsity that `choices` were made for
        self.choices: Choices = {}
        self._rank = False, 0
        self._jobs: dict[tuple[Any, ...], PreparedOp] = {}
        self._fixed: tuple[tuple[Any, ...], Fixed] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DispatchCache, ()

    def start_over(self, kind: str, choices: Choices) -> None:
        self.kind, self.choices, self._jobs = kind, choices, {}

    def prepare(
        self, x: Tensor, weight: Tensor, spec: OpArgs, call: GradFlags, rule: Backward
    ) -> PreparedOp:
        if self is UNLINKED:
            return prepare(x, weight, spec, call, rule, {})
        layouts = x.shape, x.stride(), weight.shape, weight.stride()
        key = spec, call, layouts, x.dtype, weight.dtype, x.is_cpu
        if (job := self._jobs.get(key)) is None:
            job = prepare(x, weight, spec, call, rule, self.choices, self.kind)
            if len(self._jobs) == _JOBS_KEPT:
                self._jobs.clear()
            if job.layer_kernels.serves_again:
                self._jobs[key] = job
        rank = call.training, job.problem.tokens
        if self.job is None or self.job.spec[:2] != spec[:2] or rank >= self._rank:
            self.job, self._rank = job, rank
        return job

    def fixed(self, job: PreparedOp, weight: Tensor) -> Fixed:
        """The product by the parameter, packed again only if torch has seen it change."""
        parameter: Any = self.parameter
        version = 0 if parameter.is_inference() else parameter._version
        kind = job.layer_kernels.name, job.layer_kernels.casts_weight, job.spec, weight.dtype
        key = *kind, parameter.data_ptr(), version
        if self._fixed is None or self._fixed[0] != key:
            self._fixed = key, job.layer_kernels.fixed(weight.detach(), job.spec.transposed)
        return self._fixed[1]

    def mask_for(self, weight: Tensor) -> Tensor | None:
        """For the parameter, or for a view of it that only our own module has seen. None for a
        weight that stands in for the parameter, as in `functional_call`."""
        mask, parameter = self.mask, self.parameter
        if mask is None or not torch.is_grad_enabled() or weight.device != mask.device:
            return None
        if weight is parameter:
            return mask
        if torch.compiler.is_compiling() or parameter is None or weight._base is not parameter:
            return None
        watched = weight.grad_fn is None or weight.retains_grad or weight._backward_hooks
        if watched or mask.stride() != parameter.stride():
            return None
        offset = mask.storage_offset() + weight.storage_offset() - parameter.storage_offset()
        return mask.as_strided(weight.shape, weight.stride(), offset)

    def only_accumulates(self) -> bool:
        """In a backward pass: whether the gradient goes into `.grad` unseen. Through
        `torch.autograd.grad` or a hook of the user's own it must be whole, as on stock torch."""
        parameter: Any = self.parameter
        hooks = (parameter._backward_hooks or {}).values()
        if not parameter.requires_grad or not all(hasattr(h, "ignores_gradient") for h in hooks):
            return False
        try:
            node = torch.autograd.graph.get_gradient_edge(parameter).node
            return torch._C._will_engine_execute_node(node)
        except RuntimeError:  # which is how torch answers inside autograd.grad
            return False

    def describe_plan(self, swapped: bool = False) -> str:
        if (job := self.job) is None or not job.spec.slices:
            return "slices planned for each input"
        return describe(job.problem, job.spec, job.plan, job.scratch, swapped)


UNLINKED = DispatchCache()
