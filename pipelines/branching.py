"""Checks that a run can branch from a checkpoint, and starts its folder there."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from asyncrl.actors import Buffer, Learner
from asyncrl.config.graph import Graph
from asyncrl.config.job import Job
from asyncrl.errors import require
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines.runtime.supervisor import is_finished
from asyncrl.scheduling.branching import on_other_data, on_same_data
from asyncrl.scheduling.state import SchedulerState
from asyncrl.storage.branches import COPYING, Parent, manifest_checksum, start_branch
from asyncrl.storage.run_folder import RunFolder
from asyncrl.storage.step_folders import step_name

Identity = Mapping[str, Any]


def find_parent(branch_from: str | Path | None, folder: RunFolder) -> Parent | None:
    """Returns None unless the branch is still to be made. One that has been made needs its parent no more."""
    stored = folder.stored({}, to_write=False)
    if branch_from is None:
        fault = f"{folder.path} holds a branch that was not yet copied; give --branch-from again"
        require(not (stored and COPYING in stored), fault)
        return None
    given = Path(branch_from).expanduser()
    place = given.parent.parent.resolve() / given.parent.name / given.name  # checkpoints/ may be a link
    place = place if given.parent.name == "checkpoints" else given.resolve()
    if stored and COPYING not in stored:
        _require_same_branch(place, folder)
        return None
    parent = Parent.open(place)
    fault = f"--out is inside {parent.folder.path}, which a branch leaves alone; choose another --out"
    require(not folder.path.is_relative_to(parent.folder.path), fault)
    return parent


class Branch:
    def __init__(
        self, parent: Parent, job: Job, identity: Identity, as_first_release: Callable[[], Identity]
    ) -> None:
        """Raises ConfigError if the run cannot start from this parent."""
        self._parent, self._identity = parent, identity
        before, step, run = parent.record["identity"], parent.checkpoint.version, parent.folder.path
        config = [f" (--config {path} has its flags)" for path in sorted(run.glob("config*.toml"))[:1]]
        found = f"the model of {run} was {before.get('model')}, and this is {identity['model']}"
        advice = f"a branch needs its parent's model, LoRA settings and --train-vision{''.join(config)}"
        require(before.get("model") == identity["model"], f"{found}; {advice}")
        self.same_data = before == identity or before == as_first_release()

        fault = f"a branch counts on from its parent's {step} steps, so --steps {job.steps} leaves it none"
        require(job.steps is None or job.steps > step, fault)
        at_end = self.same_data and parent.record.get("finished", {}).get("steps") == step
        fault = f"{run} had used up its data by step {step}; give more --epochs, --steps alone, or other data"
        require(not (at_end and is_finished(parent.record, job)), fault)

    def start(self, graph: Graph, folder: RunFolder, progress: Progress) -> None:
        """Call it with the folder locked."""
        parent, lr = self._parent, graph.the(Learner).lr or 0
        stored = folder.stored(self._identity)
        require(not stored or COPYING in stored, f"another run has just started in {folder.path}")
        progress.phase("copying the parent's checkpoint and logs")
        saved = SchedulerState.decode(parent.checkpoint.scheduler_state.read_bytes())
        sources = (source.name for source in graph.the(Buffer).sources)
        state = on_same_data(saved) if self.same_data else on_other_data(saved, sources)
        start_branch(folder, parent, self._identity, state.encode(), same_data=self.same_data)
        differ = "or their order or use differ, so they are taken from the start"
        rows = "go on where it was" if self.same_data else differ
        progress.say(f"branching from {parent.checkpoint.path}; the rows {rows}")
        if (factor := parent.folder.rollbacks.lr_factor(lr)) < 1:
            lowered = f"rollbacks had lowered the parent's learning rate to {lr * factor:g}"
            progress.warn(f"{lowered}, and the branch takes {lr:g}")


def _require_same_branch(place: Path, folder: RunFolder) -> None:
    points, advice = folder.branch_points(), "choose another --out"
    require(points, f"{folder.path} already holds a run, which is no branch; {advice}")
    first = Path(points[-1].run, "checkpoints", step_name(points[-1].step))
    if place != first and (place / "manifest.json").is_file():  # the parent may have been moved
        is_same = manifest_checksum(place) == points[-1].checksum
    else:
        is_same = place.name == first.name
    require(is_same, f"{folder.path} already holds a branch from {first}; {advice}")
