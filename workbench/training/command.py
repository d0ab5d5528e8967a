"""`python -m workbench.run`: checks every job, then lets Hydra launch them."""

import os
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from workbench._errors import TrainingError, WorkbenchError, unknown
from workbench.tracking.directory import DEFAULT_PARENT
from workbench.training.config import (
    Request,
    compose_job,
    expand,
    for_hydra,
    parse_request,
    reworded,
)
from workbench.training.launch import check, launch
from workbench.training.yaml_values import plain

# With these Hydra prints something and runs nothing.
_INFORMATIVE = (
    "--help",
    "-h",
    "--hydra-help",
    "--version",
    "--cfg",
    "-c",
    "--info",
    "-i",
    "--shell-completion",
    "-sc",
)
# The run directory holds all of a run, so Hydra is to make no folders or logs of its own. A sweep
# leaves only its multirun.yaml.
_HYDRA = (
    "hydra.run.dir=.",
    "hydra.output_subdir=null",
    f"hydra.sweep.dir={DEFAULT_PARENT}/.sweeps/${{now:%Y%m%d-%H%M%S}}",
    "hydra.sweep.subdir=.",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.help.app_name=workbench.run",
)


def run_command(words: Sequence[str]) -> None:
    request = parse_request(words)
    flags = [flag.partition("=")[0] for flag in request.flags]
    if any(flag in _INFORMATIVE for flag in flags):
        # Among the overrides are these flags' own values, such as the `job` of `--cfg job`.
        with reworded(request, [word for word in request.overrides if "=" in word]):
            return _hydra_main(request, words, numbered=False)
    for flag in set(flags) - {"--run", "-r"}:
        raise unknown(
            "option", flag, ["--multirun", "--config-dir", "--config-path", "--cfg", "--help"]
        )
    configs = [compose_job(request, overrides) for overrides in expand(request)]
    if not request.multirun:
        launch(configs[0])
        return None
    outs = [config.get("out") for config in configs]
    numbered = len(set(map(str, outs))) < len(outs)
    for number, config in enumerate(configs):
        check({**config, "out": _job_out(config.get("out"), number, numbered)})
    return _hydra_main(request, words, numbered)


def _job_out(out: str | None, number: int, numbered: bool) -> str | None:
    """Jobs that would share one `out` each get a numbered folder in it."""
    return str(Path(out, str(number))) if numbered and isinstance(out, str) else out


def _hydra_main(request: Request, words: Sequence[str], numbered: bool) -> None:
    sweep = time.strftime("sweep-%Y%m%d-%H%M%S")

    def job(config: DictConfig) -> None:
        values, number = plain(config), HydraConfig.get().job.num
        overrides = " ".join(HydraConfig.get().overrides.task).replace("@_global_", "")
        print(f"\njob {number}: {overrides}", flush=True)
        try:
            launch({**values, "out": _job_out(values.get("out"), number, numbered)}, sweep=sweep)
        except Exception as error:  # Hydra runs the other jobs, then raises the first error
            known = isinstance(error, WorkbenchError)
            print(f"error: {error}" if known else traceback.format_exc(), file=sys.stderr)
            raise TrainingError(f"job {number} of the sweep failed ({overrides}).") from None

    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise errors, for us to word
    start = next(
        (i for i, word in enumerate(words) if word in request.overrides and "=" in word), 0
    )
    path = ["--config-path", str(request.primary)]
    sys.argv[1:] = for_hydra([*words[:start], *_HYDRA, *words[start:], *path])
    hydra.main(config_path=None, config_name="config", version_base="1.3")(job)()
