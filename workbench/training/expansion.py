"""From a command line's overrides to those of each job."""

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from workbench._errors import InputError
from workbench.training.config import Request, own_hydra, reworded


def expand(request: Request) -> list[list[str]]:
    """The overrides of each job."""
    parsed = [_parse(word) for word in request.overrides]
    for override in parsed:
        if override.is_sweep_override() and not request.multirun:
            raise InputError(
                f"{override.input_line} gives several values. To run each, use "
                "`python -m workbench.run -m ...`; for a list, write [a,b]."
            )
        if override.is_sweep_override() and override.is_hydra_override():
            raise InputError(f"{override.input_line}: Hydra's own settings cannot be swept.")
        if override.key_or_group == "hydra.run.dir":
            raise InputError("the run directory is set by out=..., not by hydra.run.dir.")
    if not request.multirun:
        return [request.overrides]
    with reworded(request, request.overrides), own_hydra(request):
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())  # for glob(*)
        jobs = BasicSweeper.split_arguments(parser.parse_overrides(request.overrides), None)[0]
    if not jobs:
        raise InputError(f"there are no jobs: one of {' '.join(request.overrides)} has no values.")
    return jobs


def _parse(word: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([word])[0]
    except HydraException:
        key, equals, value = word.partition("=")
        advice = f"""Quote an unusual value: "{key}='{value}'".""" if equals else "Write key=value."
        raise InputError(f"cannot read the override {word!r}. {advice}") from None
