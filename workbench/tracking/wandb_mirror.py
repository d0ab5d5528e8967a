"""Copies a run to W&B. The run directory is the truth, so nothing here may stop a run."""

import contextlib
import math
import shlex
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench._errors import InputError, require_choice, require_type, warn
from workbench._internals.wandb import has_key_for, is_from_dead_service
from workbench.sparsity.sparsifier import Sparsifier
from workbench.tracking import artifacts, history, wandb_media, wandb_parts
from workbench.tracking.configs import names_in

DEFAULT_PROJECT = "sparse-workbench"
_START_SECONDS, _FINISH_SECONDS = 20, 120
_MEDIA_SHARE = 0.01


@dataclass(frozen=True)
class WandbSettings:
    mode: str = "auto"
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    tags: list[str] | None = None
    media: bool = True
    artifact: bool = False

    def __post_init__(self) -> None:
        require_choice("mode", self.mode, ["auto", "online", "offline", "disabled"])
        for key in ("project", "entity", "group"):
            require_type(key, getattr(self, key), str | None, "a name")
        require_type("tags", self.tags, list | None, "a list, such as [baseline]")
        for key in ("media", "artifact"):
            require_type(key, getattr(self, key), bool, "true or false")


class WandbMirror:
    """`status` says where the copy is, and what went wrong if anything did.

    A resumed run gives its `earlier` status, and the most steps whose rows may be `repeated`.
    W&B cannot take a row back, so the mirror goes on after the last one that it holds.
    """

    def __init__(
        self,
        settings: WandbSettings,
        path: Path,
        config: dict[str, Any],
        sweep: str | None = None,
        earlier: Mapping[str, Any] | None = None,
        repeated: int = 0,
    ) -> None:
        self._settings, self._path = settings, path
        self._earlier = dict(earlier or {})
        kept = {k: v for k, v in self._earlier.items() if k in ("id", "ahead", "last_step")}
        self.status: dict[str, Any] = {"mode": "disabled", **kept}
        # W&B drops a row unless its own counter rises, so after a step back it runs ahead.
        self._ahead = self._earlier.get("ahead", 0)
        self._last_step = -1
        self._run: Any = None
        self._broken = False
        self._next_media = -math.inf
        if settings.mode != "disabled":
            with self._contained():
                self._start(settings, path, config, sweep)
                if "id" in self._earlier:
                    self._catch_up(repeated)

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        if self._run is not None and not self._broken and step > self._last_step:
            with self._contained():
                self._run.log({"step": step, **metrics}, step=step + self._ahead, commit=True)
                self._last_step = step

    def media(self, sparsifier: Sparsifier, last: bool) -> dict[str, Any]:
        """Pictures and histograms of the masks as they stand, to be logged with a row. Between the
        first and the last, there are none if they would take too much of the run's time."""
        began, media = time.monotonic(), {}
        wanted = self._settings.media and (last or began >= self._next_media)
        if wanted and self._run is not None and not self._broken:
            with self._contained():
                media = wandb_media.of_masks(sparsifier)
            self._next_media = began + (time.monotonic() - began) / _MEDIA_SHARE
        return media

    def finish(self, summary: Mapping[str, Any]) -> None:
        if self._run is not None:
            with self._contained():
                self._run.summary.update({key: summary[key] for key in ("status", "layers")})
                if self._settings.media and not self._broken:
                    self._run.summary["layer_table"] = wandb_media.layer_table(summary)
            if self._settings.artifact and not self._broken:
                with self._contained():
                    self.status["artifact"] = artifacts.upload(self._run, self._path)
            with self._contained():
                self._run.finish(exit_code=int(summary["status"] != "finished"))
                if not self._broken:
                    self.status["last_step"] = self._last_step

    def describe(self) -> str:
        status = self.status
        if "error" in status:
            return f"failed ({status['error']}); the run directory is complete"
        if status["mode"] == "offline":
            return f"offline; upload it with: {status['sync']}"
        where = status.get("url") or status["mode"]
        return (
            f"{where}; elsewhere, wb.load_run({status['artifact']!r})"
            if "artifact" in status
            else where
        )

    def _start(
        self, settings: WandbSettings, path: Path, config: dict[str, Any], sweep: str | None
    ) -> None:
        import wandb  # a second to import, and a broken install is one more failure to contain

        own = wandb.setup().settings  # WANDB_MODE, WANDB_PROJECT, `wandb offline` and the like

        project = settings.project or own.project or DEFAULT_PROJECT
        tags = [str(tag) for tag in settings.tags or ()]
        tags = [tag for tag in tags if _accepted("That tag is left out", run_tags=(tag,))]

        def start(mode: Any) -> None:
            self._run = wandb.init(
                dir=path,
                id=self._earlier.get("id"),
                resume="allow" if "id" in self._earlier and mode == "online" else None,
                name=path.name,
                config={**config, **names_in(config), "experiment": config["name"], "sweep": sweep},
                project=project,
                entity=settings.entity,
                group=settings.group
                or own.run_group
                or "/".join(filter(None, (config["name"], sweep))),
                tags=None if settings.tags is None else tags,
                mode=mode,
                reinit="create_new",  # leaves alone a run that the user has open
                settings=wandb.Settings(
                    console="off",
                    silent=True,
                    init_timeout=_START_SECONDS,
                    finish_timeout=_FINISH_SECONDS,
                    finish_timeout_raises=True,
                ),
            )

        mode = settings.mode
        if mode == "auto" and own.mode in ("offline", "dryrun", "disabled"):
            mode = own.mode
        if mode == "disabled":
            return
        if not _accepted(f"Logging offline, to the project {DEFAULT_PROJECT}", project=project):
            mode, project = "offline", DEFAULT_PROJECT
        if mode in ("auto", "online"):
            try:
                if logged_in():
                    start("online")
                elif mode == "online":
                    warn("wandb.mode=online needs `wandb login` first: logging offline.")
            except Exception as error:
                warn(f"W&B did not start an online run ({_first_line(error)}): logging offline.")
        if self._run is None:
            start("offline")
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")
        self.status |= {"mode": "offline" if self._run.offline else "online", "id": self._run.id}
        own_folder = Path(self._run.settings.sync_dir)
        earlier = sorted(
            set(own_folder.parent.glob(f"offline-run-*-{self._run.id}*")) - {own_folder}
        )
        self.status["sync"] = shlex.join(["wandb", "sync", *map(str, [*earlier, own_folder])])
        if not self._run.offline:
            self.status["url"] = self._run.url

    def _catch_up(self, repeated: int) -> None:
        """After a kill, W&B may hold rows from beyond the checkpoint, or lack some from before."""
        if (last := self.status.pop("last_step", None)) is None:
            if self._earlier.get("mode") == self.status["mode"] == "online":
                last = self._run.step - 1 - self._ahead
            else:
                last = wandb_parts.last_step(Path(self._run.settings.sync_dir), self._run.id)
        if last is None:
            warn("W&B's files of the earlier start cannot be read, so it may show steps twice.")
            self.status["ahead"] = self._ahead = self._ahead + repeated
            return
        self._last_step = last
        for row in history.read_rows(self._path / "metrics.jsonl"):
            self.log(int(row["step"]), row)

    @contextlib.contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._broken:
                self._broken = True
                self.status["error"] = _first_line(error)
                warn(f"W&B failed ({_first_line(error)}). The run directory is not affected.")
            # The client never restarts its helper process, so every later run would fail too.
            with contextlib.suppress(Exception):
                if is_from_dead_service(error):
                    sys.modules["wandb"].teardown()


def _accepted(otherwise: str, **setting: Any) -> bool:
    """By the client's own rules, which it applies offline too."""
    import wandb

    try:
        wandb.Settings(**setting)
    except (wandb.Error, ValueError) as error:
        cause = error.errors()[0]["msg"] if hasattr(error, "errors") else error  # pydantic's
        warn(f"W&B refuses a name. {cause}. {otherwise}.")
        return False
    return True


def logged_in() -> bool:
    """With no prompt and no network call, and whatever WANDB_MODE says."""
    import wandb

    try:
        return has_key_for(wandb.setup().settings.base_url)
    except wandb.Error as error:
        raise InputError(f"the W&B key is not valid: {error} Run `wandb login`.") from None


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
