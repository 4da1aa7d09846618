"""What the actors print, in files of the run's folder and not on the terminal."""

import re
import shutil
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ray._private.ray_logging import global_worker_stdstream_dispatcher as dispatcher

from asyncrl.errors import RunError
from asyncrl.storage.run_folder import RunFolder
from asyncrl.utils.terminal import escape_control_chars, uncoloured

TAIL = 30  # lines of a failed actor's output, which an error shows
LINGER_SECONDS = 0.2  # Ray reads the actors' output ten times a second

_RAYS_OWN, _OURS = "ray_print_logs", "asyncrl"
_FILES = {f"{name.title()}Actor": name for name in ("generator", "stage", "buffer", "learner", "broadcaster")}
_FILES |= {"TinkerEngineActor": "generator", "TinkerTrainerActor": "learner"}

Handler = Callable[[dict[str, Any]], None]


@contextmanager
def actor_logs(folder: RunFolder) -> Iterator[None]:
    """Within a connection to Ray. Ray's own errors, and what other actors print, are shown as before."""
    printer = dict(dispatcher.handlers).get(_RAYS_OWN)
    if printer is None:  # whoever joined Ray has turned its forwarding off
        yield
        return
    logs = _Logs(folder.logs, printer)
    dispatcher.add_handler(_OURS, logs.take)
    dispatcher.remove_handler(_RAYS_OWN)
    failure, is_new = None, not folder.logs.exists()
    try:
        yield
    except RunError as error:
        failure = error
        raise
    finally:
        time.sleep(LINGER_SECONDS * (2 if failure else 1))
        dispatcher.remove_handler(_OURS)
        dispatcher.add_handler(_RAYS_OWN, printer)
        kept = folder.logs
        # A run that never started leaves nothing in its folder.
        if is_new and kept.exists() and {each.name for each in folder.path.iterdir()} <= {kept.name, ".lock"}:
            kept = Path(shutil.move(kept, tempfile.mkdtemp(prefix="asyncrl-")))
        if failure and kept.exists():
            failure.args = (
                f"{failure}\n\n{logs.tail(str(failure))}All that the actors printed is in {kept}",
            )


class _Logs:
    def __init__(self, folder: Path, printer: Handler) -> None:
        self._folder, self._printer = folder, printer
        self._tails: defaultdict[str, deque[str]] = defaultdict(lambda: deque(maxlen=TAIL))

    def take(self, batch: dict[str, Any]) -> None:
        """On a thread of Ray's, which an error would end."""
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
                return
        self._printer(batch)

    def tail(self, error: str) -> str:
        """Of the actor that the error names first. An engine prints its cause, and raises only a hint."""
        found = re.match(r"(\S+?)(\[\d+\])? (died|failed)", error)
        name = found and (found[1] if found[1] in _FILES.values() else "stage")
        lines = name and self._tails.get(name)
        return f"The last lines of {name}.log:\n{''.join(lines)}" if lines else ""
