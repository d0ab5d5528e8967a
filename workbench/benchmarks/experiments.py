"""The training step of a whole experiment, beside the same one dense or masked."""

import contextlib
import functools
import math
import timeit
from collections.abc import Iterator, Sequence

from workbench import _paths
from workbench._errors import InputError, say
from workbench.benchmarks.cases import Case, Work, repeated
from workbench.training.config import compose_job, parse_request
from workbench.training.launch import prepared

_SECONDS = 0.2  # of one timing, since a small model's step is too short to time alone


def experiment_case(words: Sequence[str], rival: Sequence[str]) -> Iterator[Case]:
    """Both sides are at their target sparsity from the start. `rival` overrides the other side."""
    request = parse_request(words)
    with contextlib.ExitStack() as stack:
        steps: list[Work] = []
        for extra in (rival, ()):
            overrides = [*request.overrides, *extra, "trainer.device=cpu", "wandb.mode=disabled"]
            experiment = stack.enter_context(prepared(compose_job(request, overrides)))
            experiment.sparsifier._hold_target()
            size = experiment.settings.trainer.batch_size
            for group in experiment.learner.optimizer.param_groups:
                group["lr"] *= 1e-3  # the same work, without fitting one batch until it underflows
            batch = experiment.data.training_batch(0, size, 0)
            steps.append(functools.partial(experiment.learner.step, batch))
        steps[0]()
        count = math.ceil(_SECONDS / timeit.timeit(steps[0], number=1))
        theirs, ours = (repeated(step, count) for step in steps)
        name = f"step of {' '.join(request.overrides)}"
        yield Case(name, f"against {rival[0]}", size, theirs, ours, None, count)


def against_dense(words: Sequence[str]) -> Iterator[Case]:
    return experiment_case(words, ["method=dense", "permute=false"])


def shipped_against_masked(only: Sequence[str] | None = None) -> Iterator[Case]:
    """`auto` should never lose to the back end that it falls back to."""
    for path in sorted(_paths.shipped("conf").glob("exp/*.yaml")):
        if only is None or path.stem in only:
            try:
                yield from experiment_case([f"+exp={path.stem}"], ["backend=masked"])
            except (InputError, ModuleNotFoundError) as error:
                say(f"not measuring {path.stem}: {error}")
