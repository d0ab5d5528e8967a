"""What passes between a Sparsifier and the modules that it has accelerated."""

from typing import Any

import torch
from torch import Tensor

from workbench.nn._job import Job
from workbench.nn._plan import describe


class Link:
    """A deep copy or a pickle of a module has no Sparsifier, and so gets a blank one."""

    def __init__(self, parameter: Tensor | None = None) -> None:
        self.parameter = parameter
        self.mask: Tensor | None = None  # set while nobody will read `.grad` outside it
        self.job: Job | None = None  # the largest that has run outside a compiled graph

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, ()

    def mask_for(self, weight: Tensor) -> Tensor | None:
        """None for a weight that stands in for the parameter, as in `functional_call`."""
        if self.mask is None or weight is not self.parameter or not torch.is_grad_enabled():
            return None
        return self.mask if weight.is_cpu and self.mask.is_cpu else None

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

    def saw(self, job: Job) -> None:
        old = self.job
        if self is UNLINKED:
            return
        if old is None or old.spec != job.spec or job.problem.tokens >= old.problem.tokens:
            self.job = job


UNLINKED = Link()
