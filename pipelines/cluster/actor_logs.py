"""Sends what the actors print to files in the run's folder, and not to the terminal."""

import re
import shutil
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from asyncrl.errors import Explained, RunError
from asyncrl.pipelines.cluster.ray_compat import intercept_output
from asyncrl.storage.run_folder import RunFolder
from asyncrl.utils.terminal import escape_control_chars, uncoloured

TAIL = 30  # lines of a failed actor's output, which an error shows
FLUSH_SECONDS = 0.2  # Ray reads the actors' output ten times a second

_FILES = {f"{name.title()}Actor": name for name in ("generator", "stage", "buffer", "learner", "broadcaster")}
_FILES |= {"TinkerEngineActor": "generator", "TinkerTrainerActor": "learner"}


@contextmanager
def actor_logs(folder: RunFolder) -> Iterator[None]:
    """Needs a connection to Ray. Ray's own errors, and what other actors print, are still shown."""
    logs, failure, is_new = _Logs(folder.logs), None, not folder.logs.exists()
    try:
        with intercept_output(logs.take):
            try:
                yield
            except RunError as error:
                failure = error
                raise
            finally:
                time.sleep(FLUSH_SECONDS * (2 if failure else 1))
    finally:
        kept = folder.logs
        # A run that never started leaves nothing in its folder.
        if is_new and kept.exists() and {each.name for each in folder.path.iterdir()} <= {kept.name, ".lock"}:
            kept = Path(shutil.move(kept, tempfile.mkdtemp(prefix="asyncrl-")))
        if failure and kept.exists() and not isinstance(failure, Explained):
            tail = logs.tail(str(failure))
            failure.args = (f"{failure}\n\n{tail}All that the actors printed is in {kept}",)


class _Logs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tails: defaultdict[str, deque[str]] = defaultdict(lambda: deque(maxlen=TAIL))

    def take(self, batch: dict[str, Any]) -> bool:
        """Returns whether it was written. This runs on a thread of Ray's, which an error would end."""
        actor = batch.get("actor_name")
        unnamed = not actor and not batch.get("task_name") and str(batch.get("pid")).isdigit()
        if name := "ray" if unnamed else _FILES.get(actor or ""):
            place = batch["pid"] if batch["ip"] == batch["localhost"] else f"{batch['ip']}:{batch['pid']}"
            head = f"{time.strftime('%H:%M:%S')} [{place}]"
            lines = [f"{head} {escape_control_chars(uncoloured(line))}\n" for line in batch["lines"]]
            self._tails[name].extend(lines)
            with suppress(OSError):
                self._folder.mkdir(exist_ok=True)
                with (self._folder / f"{name}.log").open("a", encoding="utf-8") as file:
                    file.writelines(lines)
                return True
        return False

    def tail(self, error: str) -> str:
        """The last lines of the actor that the error names. vLLM prints a cause, and raises only a hint."""
        found = re.match(r"(\S+?)(\[\d+\])? (died|failed|froze)", error)
        name = found and (found[1] if found[1] in _FILES.values() else "stage")
        lines = name and self._tails.get(name)
        return f"The last lines of {name}.log:\n{''.join(lines)}" if lines else ""
