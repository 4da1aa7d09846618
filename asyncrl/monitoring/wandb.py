"""A logger for Weights & Biases. wandb is slow to import, so it is imported only when used."""

import math
import secrets
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.errors import ConfigError, one_line, require
from asyncrl.storage.run_folder import RunFolder

# wandb waits for both timeouts when the process exits.
START_SECONDS = 30  # for the server's first answer
FINISH_SECONDS = 20  # for the last upload; what is left can be sent with `wandb sync`
TABLE_SECONDS = 30  # between additions to the samples table, since each one writes a file
TABLE_ROWS = 10_000  # then a new table is started

_COLUMNS = ["step", "source", "row", "prompt", "text", "reward", "lag"]


class Wandb:
    """`options` go to `wandb.init`. The id is saved in the run's folder, so W&B resumes with the run."""

    def __init__(self, project: str, **options: Any) -> None:
        require(isinstance(project, str) and project, f"a W&B project needs a name, not {project!r}")
        self._options: dict[str, Any] = {"project": project, **options}

    def check(self) -> None:
        """Raises ConfigError if there is no API key; wandb would prompt for one behind the live view."""
        import wandb

        excepthook = sys.excepthook
        try:
            wandb.Settings(project=self._options["project"])
            mode = self._options.get("mode", wandb.setup().settings.mode)
            ready = mode not in ("online", "shared") or wandb.run or wandb.login(prompt=False, verify=False)
        except (wandb.Error, ValueError) as error:
            raise ConfigError(f"W&B cannot be used: {one_line(error)}") from None
        finally:
            sys.excepthook = excepthook  # wandb's hook adds a traceback to every error
        require(ready, "W&B has no key: run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline")

    def start(self, out: Path, settings: dict[str, Any]) -> None:
        import wandb

        self._folder = RunFolder(out)
        (folder := out / "wandb").mkdir(exist_ok=True)
        if not (kept := folder / "id").exists():
            kept.write_text(self._options.get("id") or secrets.token_hex(8))
        given = self._options.get("settings") or {}
        timeouts = {"init_timeout": START_SECONDS, "finish_timeout": FINISH_SECONDS}
        ours = {"silent": True, "console": "off", **timeouts}
        options: dict[str, Any] = {
            "id": kept.read_text(),
            "resume": "allow",
            "name": out.name,
            "dir": out,
            "reinit": "create_new",  # do not take over a wandb run that the user started
            "allow_val_change": True,
            **self._options,
            "config": settings | self._options.get("config", {}),
            "settings": ours | (given if isinstance(given, dict) else given.model_dump(exclude_unset=True)),
        }
        self._run = wandb.init(**options)
        if not self._run.offline and self._run.url:
            print(f"logging to {self._run.url}", file=sys.stderr)
        # W&B's own step cannot decrease, but ours does after a rollback or for a late evaluation.
        self._run.define_metric("*", step_metric="step")
        self._run.define_metric("eval/*", step_metric="version")
        self._table: Any = None
        self._tabled = -math.inf
        self._latest: dict[str, Any] | None = None

    def log(self, kind: str, line: dict[str, Any]) -> None:
        import wandb

        if kind == "metrics":
            counts = np.array(line["lag_counts"][: wandb.Histogram.MAX_LENGTH])
            edges = np.arange(len(counts) + 1) - 0.5
            self._run.log({**dict(_numbers(line)), "lag": wandb.Histogram(np_histogram=(counts, edges))})
        elif kind == "evals":
            version = line.pop("version")
            self._run.log({"version": version, **dict(_numbers(line, f"eval/{line['name']}/"))})
        elif kind == "samples":
            self._latest = line
            if time.monotonic() - self._tabled >= TABLE_SECONDS:
                self._tabulate(line)

    def close(self) -> None:
        try:
            if self._latest:
                self._tabulate(self._latest)
        finally:
            self._run.finish(exit_code=0 if "finished" in self._folder.record() else 1)

    def _tabulate(self, group: dict[str, Any]) -> None:
        import wandb

        if self._table is None or len(self._table.data) >= TABLE_ROWS:
            self._table = wandb.Table(columns=[*_COLUMNS], log_mode="INCREMENTAL")
        for trajectory in group["trajectories"]:
            self._table.add_data(*((group | trajectory)[column] for column in _COLUMNS))
        self._run.log({"step": group["step"], "samples": self._table})
        self._tabled, self._latest = time.monotonic(), None


def _numbers(line: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in line.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield f"{prefix}{name}", +value  # + turns a bool into an int, which can be plotted
