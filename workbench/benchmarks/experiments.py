"""The training step of a whole experiment, beside the same model's dense one."""

import math
import timeit
from collections.abc import Iterator, Sequence
from dataclasses import replace

from workbench import _paths
from workbench._errors import InputError, say
from workbench.benchmarks.cases import Case, repeated
from workbench.training.config import compose_job, parse_request
from workbench.training.dense_comparison import dense_step, limit_of, own_step, rivals_of
from workbench.training.launch import prepared

_SECONDS = 0.2  # of one timing, since a small model's step is too short to time alone


def against_dense(words: Sequence[str]) -> Iterator[Case]:
    """At the target sparsity from the start, and in the precision that the run would take."""
    request = parse_request(words)
    overrides = [*request.overrides, "trainer.device=cpu", "wandb.mode=disabled"]
    with prepared(compose_job(request, overrides)) as experiment:
        (ours := own_step(experiment))()  # which brings the masks to their target
        count = math.ceil(_SECONDS / timeit.timeit(ours, number=1))
        steps = {rival: dense_step(experiment, rival) for rival in rivals_of(experiment)}
        rivals = {rival: repeated(step, count) for rival, step in steps.items() if step}
        stock, size = next(iter(rivals)), experiment.settings.trainer.batch_size
        name, dense = f"step of {' '.join(request.overrides)}", rivals.pop(stock)
        case = Case(name, "against method=dense", size, dense, repeated(ours, count), None, count)
        yield replace(case, stock=stock, rivals=rivals, limit=limit_of(experiment))


def shipped_against_dense(only: Sequence[str] | None = None) -> Iterator[Case]:
    """`auto` should never lose."""
    for path in sorted(_paths.shipped("conf").glob("exp/*.yaml")):
        if only is None or path.stem in only:
            try:
                yield from against_dense([f"+exp={path.stem}"])
            except (InputError, ModuleNotFoundError) as error:
                say(f"not measuring {path.stem}: {error}")
