"""Runs a study's cases, in as few sweeps as tuning and the arms' needs allow."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from workbench._errors import InputError, about
from workbench.studies import grid
from workbench.studies.cases import Case
from workbench.studies.design import Tuning
from workbench.tracking.run import Run
from workbench.training.config.compose import Request
from workbench.training.launch import check, resolve
from workbench.training.sweep.multirun import run_jobs


@dataclass
class Outcome:
    """What has become of a case."""

    case: Case
    # By candidate and seed. A job that did not finish has None.
    runs: dict[tuple[int | None, int], Run | None] = field(default_factory=dict)
    chosen: int | None = None
    widened: int = 0
    over: bool = False

    @property
    def tuned(self) -> dict[str, str]:
        """The chosen candidate's settings."""
        return {} if self.chosen is None else self.case.candidates[self.chosen][0]

    def run(self, seed: int, candidate: int | None = None) -> Run | None:
        """If it has finished. By default, that of the chosen candidate."""
        return self.runs.get((self.chosen if candidate is None else candidate, seed))

    def score(self, candidate: int, seeds: Sequence[int], tuning: Tuning) -> float | None:
        """The mean over the seeds that choose. None if it diverged or failed on one."""
        values = []
        for seed in seeds[: tuning.seeds]:
            if (run := self.run(seed, candidate)) is None:
                return None
            if tuning.metric not in (metrics := run.summary["metrics"]):
                there = ", ".join(name for name in metrics if name.startswith("eval/"))
                raise InputError(f"tune: {self.case} has no {tuning.metric}, only {there}.")
            values.append(metrics[tuning.metric])
        return mean if math.isfinite(mean := sum(values) / len(values)) else None


def run_cases(
    cases: Sequence[Case], seeds: Sequence[int], tuning: Tuning | None, request: Request
) -> list[Outcome]:
    """Each candidate is tried on the seeds that choose, and the best then runs on any others. The
    request holds the launcher's settings."""
    _check(cases, seeds[0], request)
    outcomes = [Outcome(c, chosen=0 if len(c.candidates) == 1 else None) for c in cases]
    of_arm = {outcome.case.arm: outcome for outcome in outcomes}
    while ready := [
        o for o in outcomes if not o.over and all(of_arm[a].over for a in o.case.needs)
    ]:
        due = [
            (outcome, candidate, seed)
            for outcome in ready
            for candidate, seed in _due(outcome, seeds, tuning)
            if all(of_arm[arm].run(seed) for arm in outcome.case.needs)
        ]
        for (outcome, candidate, seed), run in zip(due, _launch(due, of_arm, request), strict=True):
            outcome.runs[candidate, seed] = run
        for outcome in ready:
            if outcome.chosen is None and tuning:
                _choose(outcome, seeds, tuning, of_arm, request)
            else:
                outcome.over = True
    return outcomes


def _check(cases: Sequence[Case], seed: int, request: Request) -> None:
    """A mistyped key in the last arm must not wait for the first arm's runs."""
    for case in cases:
        with about(str(case)):
            resolve(request, case.overrides(0, seed, lambda arm: arm))


def _due(outcome: Outcome, seeds: Sequence[int], tuning: Tuning | None) -> list[tuple[int, int]]:
    if outcome.chosen is None:
        choosing = seeds[: tuning.seeds if tuning else None]
        wanted = list(itertools.product(range(len(outcome.case.candidates)), choosing))
    else:
        wanted = [(outcome.chosen, seed) for seed in seeds]
    return [key for key in wanted if key not in outcome.runs]


def _overrides(case: Case, candidate: int, seed: int, of_arm: dict[str, Outcome]) -> list[str]:
    origins = {arm: str(run.path) for arm in case.needs if (run := of_arm[arm].run(seed))}
    return case.overrides(candidate, seed, origins.__getitem__)


def _launch(
    due: Sequence[tuple[Outcome, int, int]], of_arm: dict[str, Outcome], request: Request
) -> list[Run | None]:
    overrides, names = [], []
    for outcome, candidate, seed in due:
        case = outcome.case
        overrides.append(_overrides(case, candidate, seed, of_arm))
        tuned = case.candidates[candidate][0]
        names.append({"arm": case.arm, **case.settings, **tuned, "seed": str(seed)})
    if not due:
        return []
    first = dataclasses.replace(request, overrides=[*overrides[0], *request.overrides])
    jobs, failed = run_jobs(first, overrides, names, shared_out=True)
    return [None if job.number in failed else Run(job.path) for job in jobs]


def _choose(
    outcome: Outcome,
    seeds: Sequence[int],
    tuning: Tuning,
    of_arm: dict[str, Outcome],
    request: Request,
) -> None:
    """Takes the best candidate, or adds those beyond it at an edge. In a tie, the first wins."""
    case, tried = outcome.case, len(outcome.case.candidates)
    scores = {own: outcome.score(own, seeds, tuning) for own in range(tried)}
    finite = {own: tuning.sign * score for own, score in scores.items() if score is not None}
    if (best := max(finite, key=finite.__getitem__, default=None)) is None:
        outcome.over = True
        return
    for key, value in grid.edges(case, best).items() if outcome.widened < tuning.widen else ():
        if value is not None:
            case.candidates.append(grid.candidate_at(case, best, key, value))
            try:
                words = _overrides(case, -1, seeds[0], of_arm)
                check(dataclasses.replace(resolve(request, words), out=None))
            except InputError:  # the key takes no such value, so the edge stays and is reported
                case.candidates.pop()
    outcome.widened += 1
    outcome.chosen = best if len(case.candidates) == tried else None
