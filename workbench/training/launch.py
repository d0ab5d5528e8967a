"""One run from start to end: build, claim a directory, train, and close it whatever happens."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from workbench._errors import InputError, about, require_type
from workbench.sparsity import methods
from workbench.tracking.directory import RunDirectory, claim, require_free
from workbench.tracking.run import Run
from workbench.tracking.wandb_mirror import WandbMirror
from workbench.training.closing_table import closing_table
from workbench.training.config import Request, compose_job, expand, parse_request
from workbench.training.describe import describe
from workbench.training.experiment import Experiment
from workbench.training.hardware import choose_hardware
from workbench.training.loop import fit
from workbench.training.settings import Settings, read_settings


def train(
    *overrides: str, model: nn.Module | None = None, method: methods.Spelling | None = None
) -> Run:
    """Trains as `python -m workbench.run OVERRIDES...` does, and returns the Run.

    `model` and `method` stand in for the config's own. The model is trained in place, and is made
    of stock modules afterwards.
    """
    for override in overrides:
        require_type("each override", override, str, "a string such as 'seed=1'")
    request = parse_request(overrides)
    if request.multirun or request.flags:
        flag = "-m" if request.multirun else request.flags[0]
        raise InputError(f"wb.train makes one run, and does not take {flag}.")
    return launch(compose_job(request, expand(request)[0]), model, method)


def launch(
    config: dict[str, Any],
    model: nn.Module | None = None,
    method: methods.Spelling | None = None,
    sweep: str | None = None,
) -> Run:
    with prepared(config, model, method) as experiment:
        settings = experiment.settings
        path = claim(settings.out, settings.name)
        config = {**config, "out": str(path)}
        if model is not None:
            config["model"] = {"given_in_python": type(model).__qualname__}
        if method is not None:
            config["method"] = describe(experiment.method)
        if "_target_" not in config["schedule"]:  # `auto`, which is the method's own
            config["schedule"] = describe(experiment.sparsifier._schedule)
        directory = RunDirectory(path, config, experiment.hardware.describe())
        directory.update(sweep=sweep, sizes=dict(experiment.data.sizes))
        mirror = None
        try:
            mirror = WandbMirror(settings.wandb, path, config, sweep)
            directory.update(wandb=mirror.status)
            fit(experiment, directory, mirror)
            directory.update(status="finished")
        except KeyboardInterrupt:
            directory.update(status="interrupted")
            raise
        except BaseException as error:
            directory.update(status="failed", error=f"{type(error).__name__}: {error}")
            raise
        finally:
            if mirror is not None:
                mirror.finish(directory.summary)
                directory.update(wandb=mirror.status)
    run = Run(path)
    print(closing_table(run, mirror.describe()), flush=True)
    return run


def resolve(request: Request, overrides: Sequence[str]) -> dict[str, Any]:
    return compose_job(request, overrides)


def check(config: dict[str, Any]) -> None:
    """Raises whatever `launch` would raise before training."""
    with prepared(config):
        pass


@contextlib.contextmanager
def prepared(
    config: dict[str, Any], model: nn.Module | None = None, method: methods.Spelling | None = None
) -> Iterator[Experiment]:
    settings = read_settings(config)
    if settings.out is not None:
        require_free(settings.out)
    with about("trainer"):
        hardware = choose_hardware(settings.trainer.device, settings.trainer.precision)
    with hardware.selected(), _own_torch_state(settings), _returned_home(model):
        experiment = Experiment(settings, hardware, model, method)
        try:
            yield experiment
        finally:
            experiment.sparsifier.finalize()


@contextlib.contextmanager
def _own_torch_state(settings: Settings) -> Iterator[None]:
    """A notebook gets its thread count back as it was."""
    threads = torch.get_num_threads()
    with torch.enable_grad():
        torch.set_num_threads(settings.trainer.threads or threads)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


@contextlib.contextmanager
def _returned_home(model: nn.Module | None) -> Iterator[None]:
    """The caller's model ends on the device that it came from."""
    first = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    home = None if first is None else first.device
    try:
        yield
    finally:
        if model is not None and home is not None:
            model.to(home)
