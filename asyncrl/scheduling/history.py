"""Restores the collapse detector and the ranking from a run's logs, so checkpoints need not hold them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from asyncrl.config.changes import changes
from asyncrl.config.evaluation import Evaluation
from asyncrl.config.job import Job
from asyncrl.scheduling.collapse import CollapseDetector
from asyncrl.scheduling.ranking import Ranking, criterion_of
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.run_folder import RunFolder

# Other settings may change what a usual reward, norm or gap is.
_SAME_SCALE = ("lr", "schedule", "warmup_steps", "max_grad_norm", "export_every", "export_dtype", "keep_best")


def restore_ranking(
    job: Job, evaluations: Sequence[Evaluation], folder: RunFolder, checkpoint: Checkpoint | None
) -> Ranking:
    logged = folder.results(checkpoint.version) if checkpoint else []
    return Ranking(criterion_of(job, evaluations), job.early_stopping, folder.first_version(), logged)


def restore_detector(folder: RunFolder) -> CollapseDetector:
    record = folder.record()
    periods = itertools.pairwise([*record.get("earlier_settings", ()), record])
    breaks = {old["last_step"] for old, new in periods if _differ(old["settings"], new.get("settings"))}
    breaks |= folder.starts_on_other_data()
    restored = [rollback.to_version for rollback in folder.rollbacks.all().values()]
    detector = CollapseDetector(*restored[-1:])
    for line in folder.lines("metrics"):
        detector.add(line)
        if line["step"] in breaks:
            detector.reset_baselines()
    return detector


def _differ(old: Mapping[str, Any] | None, new: Mapping[str, Any] | None) -> bool:
    changed = changes(old or {}, new or {}, results_only=True)
    return any(text.partition(" was ")[0].rpartition(".")[2] not in _SAME_SCALE for text in changed)
