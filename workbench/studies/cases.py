"""From a design to its cases. A case is one arm at one value of each key that it sweeps."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from workbench._errors import InputError, about, unknown
from workbench.studies.design import Design
from workbench.training.config.compose import Request
from workbench.training.sweep.expansion import expand
from workbench.training.sweep.multirun import differences, key_of

_PLACEHOLDER = re.compile(r"\$([A-Za-z_]\w*)")


@dataclass(frozen=True, eq=False)
class Case:
    arm: str
    settings: dict[str, str]  # the values of the keys that its arm sweeps
    words: list[str]
    candidates: list[tuple[dict[str, str], list[str]]]  # for tuning: each one's settings and words

    def __str__(self) -> str:
        return " ".join([self.arm, *(f"{key}={value}" for key, value in self.settings.items())])

    @property
    def needs(self) -> set[str]:
        """The arms whose runs it names."""
        return {name for word in self.words for name in _PLACEHOLDER.findall(word)} - {"seed"}

    def overrides(self, candidate: int, seed: int, run_of: Callable[[str], str]) -> list[str]:
        """`run_of` gives the folder of another arm's run with this seed."""

        def filled(match: re.Match[str]) -> str:
            if match[1] == "seed":
                return str(seed)
            return re.sub(r"([\\()\[\]{}:=, \t])", r"\\\1", run_of(match[1]))

        words = merged([f"seed={seed}"], self.words, self.candidates[candidate][1])
        return [_PLACEHOLDER.sub(filled, word) for word in words]


def merged(*lines: Sequence[str]) -> list[str]:
    """A later override of a key takes the place of an earlier one."""
    words: dict[str, str] = {}
    for word in (word for line in lines for word in line):
        words[key_of(word)] = word
    return list(words.values())


def cases_of(design: Design, request: Request) -> list[Case]:
    """The request's own overrides come last. Whatever sets a tuned key ends its tuning."""

    def expanded(words: list[str]) -> list[tuple[dict[str, str], list[str]]]:
        jobs = expand(dataclasses.replace(request, overrides=words, multirun=True))
        return list(zip(differences(jobs), jobs, strict=True))

    cases = []
    for arm, own in design.arms.items():
        with about(f"arm {arm}"):
            fixed = {key_of(word) for word in (*own, *request.overrides)}
            over = design.tuning.over if design.tuning else []
            tuned = [word for word in over if key_of(word) not in fixed]
            common = [w for w in design.common if key_of(w) not in map(key_of, tuned)]
            for settings, words in expanded(merged(common, own, request.overrides)):
                if "seed" in settings or any(map(_fixes_the_seed, [*words, *tuned])):
                    raise InputError(
                        "a study's seeds are given by `seeds`, or by --seeds. To derive another "
                        "from each, write seed=10$seed."
                    )
                cases.append(Case(arm, settings, words, expanded(tuned)))
    _check_needs({arm: [case for case in cases if case.arm == arm] for arm in design.arms})
    return cases


def _fixes_the_seed(word: str) -> bool:
    """One run would then stand for every seed."""
    return key_of(word) == "seed" and "seed" not in _PLACEHOLDER.findall(word)


def _check_needs(arms: Mapping[str, Sequence[Case]]) -> None:
    earlier: list[str] = []
    for arm, cases in arms.items():
        for name in {name for case in cases for name in case.needs}:
            with about(f"arm {arm}"):
                if name not in earlier:
                    raise unknown("earlier arm", name, earlier)
                if len(arms[name]) > 1:
                    raise InputError(f"${name} must be one run, and that arm is a sweep.")
        earlier.append(arm)
