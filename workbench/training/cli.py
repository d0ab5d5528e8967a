"""`python -m workbench.run`: one run, a sweep, or what one of Hydra's flags prints."""

import os
import sys
from collections.abc import Sequence

import hydra

from workbench._errors import unknown
from workbench.training.config.compose import (
    Request,
    for_hydra,
    make_importable,
    parse_request,
    reworded,
)
from workbench.training.config.yaml_files import read_as_saved
from workbench.training.launch import launch, resolve
from workbench.training.sweep.expansion import expand
from workbench.training.sweep.multirun import asks_for_a_sweep, run_sweep, with_hydra
from workbench.training.sweep.search import run_search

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


def run_command(words: Sequence[str]) -> None:
    request = parse_request(words)
    flags = [flag.partition("=")[0] for flag in request.flags]
    if any(flag in _INFORMATIVE for flag in flags):
        return _inform(request, words)
    for flag in set(flags) - {"--run", "-r"}:
        raise unknown(
            "option", flag, ["--multirun", "--config-dir", "--config-path", "--cfg", "--help"]
        )
    make_importable(request.code_folders)
    if asks_for_a_sweep(request, config := with_hydra(request)):
        basic = config.hydra.sweeper._target_.endswith(".BasicSweeper")
        return (run_sweep if basic else run_search)(request, config)
    launch(resolve(request, expand(request)[0]))
    return None


def _inform(request: Request, words: Sequence[str]) -> None:
    # Among the overrides are these flags' own values, such as the `job` of `--cfg job`.
    overrides = [word for word in request.overrides if "=" in word]
    start = words.index(overrides[0]) if overrides else 0
    name, path = "hydra.help.app_name=workbench.run", ["--config-path", str(request.primary)]
    sys.argv[1:] = for_hydra([*words[:start], name, *words[start:], *path])
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise errors, for us to word
    with reworded(request, overrides), read_as_saved(request.folders):
        hydra.main(config_path=None, config_name="config", version_base="1.3")(lambda _: None)()
