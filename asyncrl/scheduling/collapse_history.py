"""Restores the collapse detector from a run's folder, so that checkpoints need not hold it."""

from asyncrl.config.changes import changes
from asyncrl.scheduling.collapse import CollapseDetector
from asyncrl.storage.run_folder import RunFolder

_SAME_SCALE = ("lr", "schedule", "warmup_steps")  # other settings may change what a usual reward or norm is


def replay(folder: RunFolder) -> CollapseDetector:
    record, start = folder.record(), 0
    for earlier in record.get("earlier_settings", ()):
        changed = changes(earlier["settings"] or {}, record.get("settings", {}), results_only=True)
        if any(text.partition(" was ")[0].rpartition(".")[2] not in _SAME_SCALE for text in changed):
            start = earlier["last_step"]
    restored = [rollback.to_version for rollback in folder.rollbacks.all().values()]
    detector = CollapseDetector(max([start, *restored[-1:]]))
    for line in folder.lines("metrics"):
        if line["step"] > start:
            detector.add(line)
    detector.has_reported = False  # a run that resumes in a collapse says so again
    return detector
