"""Restores the collapse detector from a run's folder, so that checkpoints need not hold it."""

import itertools
from collections.abc import Mapping
from typing import Any

from asyncrl.config.changes import changes
from asyncrl.scheduling.collapse import CollapseDetector
from asyncrl.storage.run_folder import RunFolder

# Other settings may change what a usual reward, norm or gap is.
_SAME_SCALE = ("lr", "schedule", "warmup_steps", "max_grad_norm", "export_every", "export_dtype", "keep_best")


def replay(folder: RunFolder) -> CollapseDetector:
    record = folder.record()
    periods = itertools.pairwise([*record.get("earlier_settings", ()), record])
    breaks = {old["last_step"] for old, new in periods if _differ(old["settings"], new.get("settings"))}
    breaks |= folder.starts_on_other_data()
    restored = [rollback.to_version for rollback in folder.rollbacks.all().values()]
    detector = CollapseDetector(*restored[-1:])
    for line in folder.lines("metrics"):
        detector.add(line)
        if line["step"] in breaks:
            detector.start_again()
    return detector


def _differ(old: Mapping[str, Any] | None, new: Mapping[str, Any] | None) -> bool:
    changed = changes(old or {}, new or {}, results_only=True)
    return any(text.partition(" was ")[0].rpartition(".")[2] not in _SAME_SCALE for text in changed)
