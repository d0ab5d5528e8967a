"""Runs a study's cases, in as few sweeps as tuning and the arms' needs allow."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from workbench._errors import InputError, about
from workbench.studies.cases import Case
from workbench.studies.design import Tuning
from workbench.tracking.run import Run
from workbench.training.config.compose import Request
from workbench.training.launch import resolve
from workbench.training.sweep.multirun import run_jobs


@dataclass
class Outcome:
    """What has become of a case."""

    case: Case
    # By candidate and seed. A job that did not finish has None.
    runs: dict[tuple[int | None, int], Run | None] = field(default_factory=dict)
    chosen: int | None = None
    over: bool = False

    @property
    def tuned(self) -> dict[str, str]:
        """The chosen candidate's settings."""
        return {} if self.chosen is None else self.case.candidates[self.chosen][0]

    def run(self, seed: int, candidate: int | None = None) -> Run | None:
        """If it has finished. By default, that of the chosen candidate."""
        return self.runs.get((self.chosen if candidate is None else candidate, seed))


def run_cases(
    cases: Sequence[Case], seeds: Sequence[int], tuning: Tuning | None, request: Request
) -> list[Outcome]:
    """Each candidate is tried on the first seed, and the best then runs on the others. The request
    holds the launcher's settings."""
    _check(cases, seeds[0], request)
    outcomes = [Outcome(c, chosen=0 if len(c.candidates) == 1 else None) for c in cases]
    of_arm = {outcome.case.arm: outcome for outcome in outcomes}
    while ready := [
        o for o in outcomes if not o.over and all(of_arm[a].over for a in o.case.needs)
    ]:
        due = [
            (outcome, candidate, seed)
            for outcome in ready
            for candidate, seed in _due(outcome, seeds)
            if all(of_arm[arm].run(seed) for arm in outcome.case.needs)
        ]
        for (outcome, candidate, seed), run in zip(due, _launch(due, of_arm, request), strict=True):
            outcome.runs[candidate, seed] = run
        for outcome in ready:
            if outcome.chosen is None and tuning:
                outcome.chosen = _best(outcome, seeds[0], tuning)
                outcome.over = outcome.chosen is None
            else:
                outcome.over = True
    return outcomes


def _check(cases: Sequence[Case], seed: int, request: Request) -> None:
    """A mistyped key in the last arm must not wait for the first arm's runs."""
    for case in cases:
        with about(str(case)):
            resolve(request, case.overrides(0, seed, lambda arm: arm))


def _due(outcome: Outcome, seeds: Sequence[int]) -> list[tuple[int, int]]:
    if outcome.chosen is None:
        return [(candidate, seeds[0]) for candidate in range(len(outcome.case.candidates))]
    return [key for seed in seeds if (key := (outcome.chosen, seed)) not in outcome.runs]


def _launch(
    due: Sequence[tuple[Outcome, int, int]], of_arm: dict[str, Outcome], request: Request
) -> list[Run | None]:
    overrides, names = [], []
    for outcome, candidate, seed in due:
        case = outcome.case
        origins = {arm: str(run.path) for arm in case.needs if (run := of_arm[arm].run(seed))}
        overrides.append(case.overrides(candidate, seed, origins.__getitem__))
        tuned = case.candidates[candidate][0]
        names.append({"arm": case.arm, **case.settings, **tuned, "seed": str(seed)})
    if not due:
        return []
    first = dataclasses.replace(request, overrides=[*overrides[0], *request.overrides])
    jobs, failed = run_jobs(first, overrides, names, shared_out=True)
    return [None if job.number in failed else Run(job.path) for job in jobs]


def _best(outcome: Outcome, seed: int, tuning: Tuning) -> int | None:
    """A candidate that diverged or failed has lost. In a tie, the first wins."""
    scores = {}
    for candidate in range(len(outcome.case.candidates)):
        if (run := outcome.run(seed, candidate)) is not None:
            if tuning.metric not in (metrics := run.summary["metrics"]):
                there = ", ".join(name for name in metrics if name.startswith("eval/"))
                raise InputError(f"tune: {outcome.case} has no {tuning.metric}, only {there}.")
            if math.isfinite(metrics[tuning.metric]):
                scores[candidate] = tuning.sign * metrics[tuning.metric]
    return max(scores, key=scores.__getitem__, default=None)
