"""What the callbacks have in common: one `wb.sparsify` call for each training, and its record."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from workbench._errors import InputError, require_choice, require_type
from workbench.sparsity import methods
from workbench.sparsity.engine import carried, shards
from workbench.sparsity.sparsifier import Sparsifier
from workbench.sparsity.sparsify import listed_optimizers, sparsify
from workbench.tracking.directory import RunDirectory, claim
from workbench.tracking.run import read_config
from workbench.training.config.describe import describe
from workbench.training.config.user_objects import IN_PYTHON

_SNAPSHOTS, _SNAPSHOTS_KEPT, _SNAPSHOT_BYTES = 10, 100, 5e8
_RECORDED = ("pattern", "sparsity", "allocation", "layers", "exclude", "backend", "seed")
_DEFAULTS = {name: own.default for name, own in inspect.signature(sparsify).parameters.items()}


class Session:
    def __init__(self, framework: str, out: Any, options: dict[str, Any]) -> None:
        require_type("out", out, str | os.PathLike | None, "the path of a folder")
        for name in options:
            require_choice("argument", name, [*list(_DEFAULTS)[2:], "out"])
        methods.make_method(options.get("method", _DEFAULTS["method"]))
        self._framework, self._out, self._options = framework, out, options
        self.sparsifier: Sparsifier | None = None
        self._directory: RunDirectory | None = None
        self._row: dict[str, float] = {}
        self._step = self._total = 0

    def begin(
        self, model: nn.Module, optimizers: Sequence[Any], step: int, total: int | None, leads: bool
    ) -> None:
        """After the framework has loaded any checkpoint, of which `step` is the step."""
        options = {"total_steps": total, **self._options}
        if isinstance(batches := options.get("calibration"), Iterator):  # for the next training
            options["calibration"] = self._options["calibration"] = list(batches)
        own = listed_optimizers(list(optimizers))
        if step:
            self._require_state(own)
        if not leads or self._out is None:
            path = Path()
        else:
            path = self._claim(Path(self._out).expanduser().absolute(), resumed=step > 0)
        self.sparsifier = sparsify(model, own, **options)
        if step and not self.sparsifier._resumed:
            raise InputError(
                f"cannot resume from step {step}, since the checkpoint's masks do not fit: see the "
                "warning above. Give SparsifyCallback the arguments that it had then."
            )
        self._step, self._total, self._row = step, options["total_steps"] or 0, {}
        if self._out is not None:
            self._directory = RunDirectory(path, self._config(model), {}, leads)
            self._directory.rewind(step or -1)
            if not step:
                self._directory.save_snapshot(0, self.sparsifier, _SNAPSHOTS_KEPT, _SNAPSHOT_BYTES)
                self._row = self.sparsifier.stats()
            self._describe_layers()

    def after_step(self, step: int) -> None:
        self._publish()
        self._step = step
        if self._total and step % -(-self._total // _SNAPSHOTS) == 0:
            self._snapshot()

    def statistics(self) -> dict[str, float]:
        """Those of the whole model, for a logger. The run directory gets each layer's too."""
        assert self.sparsifier is not None
        self.record(found := self.sparsifier.stats())
        return {k: own for k, own in found.items() if k.startswith("mask/") and k.count("/") == 1}

    def record(self, metrics: Mapping[str, float]) -> None:
        """Adds to this step's row."""
        self._row |= metrics

    def before_checkpoint(self) -> None:
        """A resume keeps what was written up to its step, and writes nothing of that step again."""
        self._publish()

    def end(self) -> None:
        if self._directory is None or self.sparsifier is None:
            return
        if "mask/sparsity" not in self._row:
            self.statistics()
        self._publish()
        self._snapshot()
        self._describe_layers()
        model = self.sparsifier._context.calibration.model
        with shards.gathering_on_host(self._directory.writes):
            weights = {key: shards.whole(own) for key, own in model.state_dict().items()}
        self._directory.save_model(weights)
        self._directory.update(status="finished", step=self._step)
        self._directory = None

    def fail(self, error: BaseException) -> None:
        if self._directory is not None:
            stopped = isinstance(error, KeyboardInterrupt | SystemExit)
            cause = {} if stopped else {"error": f"{type(error).__name__}: {error}"}
            self._directory.close("interrupted" if stopped else "failed", **cause)
            self._directory = None

    def _require_state(self, optimizers: Sequence[Any]) -> None:
        groups = [group for own in optimizers for group in own.param_groups]
        earlier = self.sparsifier and self.sparsifier._carrier
        if earlier and earlier.has_resumed(optimizers) and (parcel := earlier.parcel()):
            groups[0][carried.KEY] = (parcel,)  # the same trainer, whose optimizer was still ours
        if carried.find(groups) is None:
            raise InputError(
                "cannot resume, since the checkpoint's optimizer holds no masks. It was saved "
                "without SparsifyCallback, without its optimizer, or from a sharded model. To "
                "start afresh from its weights, load those alone."
            )

    def _claim(self, path: Path, resumed: bool) -> Path:
        if resumed and (path / "config.yaml").exists() and "framework" in read_config(path):
            return path
        return claim(str(path), path.name)

    def _config(self, model: nn.Module) -> dict[str, Any]:
        options = _DEFAULTS | self._options
        plain = {key: describe(options[key]) for key in _RECORDED}
        return {
            "name": Path(self._out).name,
            "framework": self._framework,
            **plain,
            "method": describe(methods.make_method(options["method"])),
            "model": {IN_PYTHON: type(model).__name__},
            "data": {IN_PYTHON: self._framework},
            "task": {IN_PYTHON: self._framework},
            "trainer": {"steps": self._total},
        }

    def _publish(self) -> None:
        if self._directory is not None and self._row:
            self._directory.amend(self._step, self._row)
        self._row = {}

    def _snapshot(self) -> None:
        if self._directory is not None and self.sparsifier is not None:
            bounds = _SNAPSHOTS_KEPT, _SNAPSHOT_BYTES
            self._directory.save_snapshot(self._step, self.sparsifier, *bounds)

    def _describe_layers(self) -> None:
        if self._directory is not None and self.sparsifier is not None:
            report = self.sparsifier.report()
            self._directory.update(layers={name: asdict(own) for name, own in report.items()})
