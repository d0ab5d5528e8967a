"""One run from start to end: build, claim a directory, train, and close it whatever happens."""

import contextlib
import errno
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench._errors import (
    InputError,
    TrainingError,
    WorkbenchWarning,
    about,
    require_type,
    say,
    warn,
)
from workbench.sparsity import methods
from workbench.tracking import checkpoints, final_weights, history, trust
from workbench.tracking.checkpoints import Checkpoint
from workbench.tracking.directory import RunDirectory, claimed, require_free
from workbench.tracking.lock import locked
from workbench.tracking.run import DamagedSummary, Run, read_config
from workbench.tracking.wandb_mirror import WandbMirror, WandbSettings
from workbench.training import state
from workbench.training.config import resuming
from workbench.training.config.compose import Request, compose_job, parse_request
from workbench.training.config.python_values import with_values
from workbench.training.config.settings import Settings, TrainerSettings, read_settings
from workbench.training.config.user_objects import UserObjects
from workbench.training.experiment import Experiment
from workbench.training.loop import fit
from workbench.training.metrics.closing_table import closing_table
from workbench.training.metrics.recorder import Recorder
from workbench.training.runtime import limits, randomness
from workbench.training.runtime.hardware import Hardware, choose_hardware
from workbench.training.runtime.ranks import ALONE, Ranks, join
from workbench.training.runtime.signals import Signals
from workbench.training.sweep.expansion import expand

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def train(
    *overrides: str,
    model: nn.Module | str | Mapping[str, Any] | None = None,
    method: methods.Spelling | Mapping[str, Any] | None = None,
    data: Any = None,
    task: Any = None,
    callbacks: Any = None,
    **keys: Any,
) -> Run:
    """Trains as `python -m workbench.run OVERRIDES...` does, and returns the Run.

    `model`, `method`, `data` and `task` stand in for the config's own, and `callbacks` follow its
    own. The model is trained in place, and is made of stock modules afterwards.

    Any config key may be a Python value too, as in `sparsity=0.9`, `optimizer="sgd"`,
    `trainer={"steps": 100}` or `layers=view.settings()`.
    """
    for override in overrides:
        require_type("each override", override, str, "a string such as 'seed=1'")
    given: dict[str, Any] = {"model": model, "method": method, "data": data, "task": task}
    for group, value in list(given.items()):
        if isinstance(value, Mapping) or (isinstance(value, str) and group != "method"):
            keys[group] = given.pop(group)
    request = with_values(parse_request(overrides), keys)
    if request.multirun or request.flags:
        flag = "-m" if request.multirun else request.flags[0]
        raise InputError(f"wb.train makes one run, and does not take {flag}.")
    config = resolve(request, expand(request)[0])
    return launch(config, **given, callbacks=callbacks)


def resolve(request: Request, overrides: Sequence[str]) -> dict[str, Any]:
    """One job's config. With `resume=RUN_DIR`, the other overrides apply to that run's own."""
    return resuming.resumed_config(request, overrides) or compose_job(request, overrides)


def launch(
    config: dict[str, Any],
    model: nn.Module | None = None,
    method: methods.Spelling | None = None,
    sweep: str | None = None,
    *,
    data: Any = None,
    task: Any = None,
    callbacks: Any = None,
) -> Run:
    given, ranks = UserObjects(model, method, data, task, callbacks), join()
    with contextlib.ExitStack() as stack:
        if not ranks.leads:
            stack.enter_context(warnings.catch_warnings(action="ignore", category=WorkbenchWarning))

        def lock(path: Path) -> Path:
            stack.enter_context(locked(path))
            return path

        checkpoint = None
        if (old := _resumed(config)) is not None:
            config = ranks.from_leader(lambda: resuming.continued(given.recorded(config), old))
            # A finished run gets no lock, and another process may finish one before we have it.
            if ranks.from_leader(lambda: _is_done(config, old) or _is_done(config, lock(old))):
                if ranks.leads:
                    print(f"{old} has finished. To train on, raise trainer.steps.", flush=True)
                return Run(old)
            checkpoint = checkpoints.newest(old)
        experiment = stack.enter_context(prepared(config, given, ranks, checkpoint))
        settings, signals = experiment.settings, Signals(ranks)
        config = given.recorded(config)
        stack.enter_context(signals.holding())
        path = old or ranks.from_leader(
            lambda: stack.enter_context(claimed(settings.out, settings.name))
        )
        config |= {"out": str(path), "resume": None}
        _say_precision(experiment, checkpoint is not None)
        command = resuming.resume_command(path, ranks.count, given.names(), config)
        with _explained(path, command, ranks):
            mirrored = _train(experiment, path, config, sweep, checkpoint, signals)
        if ranks.leads:
            print(closing_table(Run(path), mirrored), flush=True)
        ranks.wait()
    return Run(path)


def _resumed(config: dict[str, Any]) -> Path | None:
    if (resume := read_settings(config).resume) is None:
        return None
    with about("resume"):
        read_config(path := Path(resume).expanduser().absolute())
    return path


def _is_done(config: dict[str, Any], path: Path) -> bool:
    """A finished run with a damaged file is not, if its last checkpoint can mend that."""
    try:
        summary = Run(path).summary
    except DamagedSummary:
        return False
    if summary["status"] != "finished" or summary["step"] < config["trainer"]["steps"]:
        return False
    damage = final_weights.damage(path, summary) or history.damage(path, summary["step"])
    mendable = summary["step"] in checkpoints.steps(path)
    if damage and not mendable:
        warn(f"{damage}, and the run no longer has its last checkpoint to mend that from.")
    return not (damage and mendable)


def _train(
    experiment: Experiment,
    path: Path,
    config: dict[str, Any],
    sweep: str | None,
    checkpoint: Checkpoint | None,
    signals: Signals,
) -> str:
    """Returns where the run's copy in W&B is."""
    settings, ranks = experiment.settings, experiment.ranks
    setting = {**experiment.hardware.describe(), "ranks": ranks.count}
    directory = RunDirectory(path, config, setting, ranks.leads)
    mirror, signalled = None, False
    try:
        sweep, steps = sweep or directory.summary.get("sweep"), directory.logged_steps()
        step, reached = checkpoint["step"] if checkpoint else -1, max(steps, default=-1)
        if checkpoint and ranks.leads and _has_lost_rows(steps, checkpoint, settings.trainer):
            warn(f"{path / 'metrics.jsonl'} has lost rows from before step {step}, for good.")
        ends = step == settings.trainer.steps  # its last row is logged again, with the test's
        logged, repeated = directory.rewind(step, not ends), max(0, reached - step + ends)
        sizes, folders = dict(experiment.data.sizes), resuming.code_folders(config)
        directory.update(sweep=sweep, sizes=sizes, code_folders=folders)
        wandb = settings.wandb if ranks.leads else WandbSettings("disabled")
        mirror = WandbMirror(wandb, path, config, sweep, directory.summary.get("wandb"), repeated)
        directory.update(wandb=mirror.status)
        recorder = Recorder(experiment, directory, mirror)
        if checkpoint:
            recorder.resume(checkpoint, logged)
            checkpoint.clear()  # as large as the model, several times over
        else:
            recorder.begin()
        fit(experiment, recorder, signals)
        directory.update(status="finished")
    except (KeyboardInterrupt, SystemExit):  # the second is how submitit leaves, to requeue
        directory.close("interrupted")
        signalled = signals.delivered
        raise
    except BaseException as error:
        directory.close("failed", error=f"{type(error).__name__}: {error}")
        raise
    finally:
        if mirror is not None:
            mirror.finish(directory.summary)
            directory.close(directory.summary["status"], wandb=mirror.status)
        if signalled:
            ranks.wait()  # torchrun ends all of the ranks as soon as one has left
    return mirror.describe()


def _has_lost_rows(steps: list[int], checkpoint: Checkpoint, trainer: TrainerSettings) -> bool:
    earlier = [step for step in steps if step < checkpoint["step"]]
    if "earlier_rows" in checkpoint:
        return len(earlier) < checkpoint["earlier_rows"]
    since = range(max(earlier, default=0) + 1, checkpoint["step"])
    return any(trainer.due(trainer.log_every, step) for step in since)


@contextlib.contextmanager
def _explained(path: Path, command: str, ranks: Ranks) -> Iterator[None]:
    """A run that was stopped from outside says how to go on."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if ranks.leads:
            step = max(checkpoints.steps(path), default=0)
            print(f"To resume from step {step}:\n{command}", file=sys.stderr, flush=True)
        raise
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise TrainingError(
            f"cannot write to {path}: {error.strerror}. Make room, and resume with:\n{command}"
        ) from None


def check(config: dict[str, Any]) -> None:
    """Raises whatever `launch` would raise before training, as one process."""
    checkpoint = None
    if (path := _resumed(config)) is not None:
        config = resuming.continued(UserObjects().recorded(config), path)
        if _is_done(config, path):
            return
        checkpoint = checkpoints.newest(path)
    config = {**config, "trainer": {**config["trainer"], "eval_before": False}}
    method = UserObjects().method_for(read_settings(config).method)
    given = UserObjects(method=method if checkpoint else method._in_rehearsal())
    with prepared(config, given, checkpoint=checkpoint):
        pass


@contextlib.contextmanager
def prepared(
    config: dict[str, Any],
    given: UserObjects | None = None,
    ranks: Ranks = ALONE,
    checkpoint: Checkpoint | None = None,
) -> Iterator[Experiment]:
    settings = read_settings(config)
    if (out := settings.out) is not None and settings.resume is None:
        ranks.from_leader(lambda: require_free(out))
    hardware = _hardware(settings, ranks, checkpoint)
    with (
        limits.explaining_memory(settings),
        trust.granted(settings.trust),
        hardware.selected(),
        randomness.borrowed(hardware),
        _own_torch_state(settings),
        _returned_home(given.model if given else None),
    ):
        experiment = Experiment(settings, hardware, given, ranks, checkpoint)
        try:
            if checkpoint:
                state.restore(experiment, checkpoint)
            yield experiment
        finally:
            experiment.sparsifier._release()


def _hardware(settings: Settings, ranks: Ranks, checkpoint: Checkpoint | None) -> Hardware:
    """Under `auto`, a resumed run keeps its precision, and every rank takes the leader's."""
    device, precision = ranks.own_device(settings.trainer.device), settings.trainer.precision
    if precision == "auto" and checkpoint:
        precision = checkpoint.get("precision", "fp32")
    with about("trainer"):
        precision = ranks.from_leader(lambda: choose_hardware(device, precision).precision)
        return choose_hardware(device, precision)


def _say_precision(experiment: Experiment, resumed: bool) -> None:
    hardware = experiment.hardware
    if experiment.settings.trainer.precision != "auto" or not experiment.ranks.leads:
        return
    if resumed and hardware.precision != choose_hardware(str(hardware.device)).precision:
        say(f"trainer.precision=auto keeps {hardware.precision}, in which this run began")
    elif hardware.precision != "fp32":
        say(
            f"trainer.precision=auto takes {hardware.precision}, which is faster on this "
            f"{'processor' if hardware.device.type == 'cpu' else 'GPU'}. "
            "For full precision, set trainer.precision=fp32"
        )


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
