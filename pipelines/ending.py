"""Whether a stored run has ended, and what is said of one that has."""

from collections.abc import Mapping
from typing import Any

from asyncrl.config.job import Job
from asyncrl.pipelines.runtime.supervisor import is_finished
from asyncrl.storage.best import score_of
from asyncrl.storage.run_folder import RunFolder


def has_ended(stored: Mapping[str, Any], job: Job) -> bool:
    """A run that stopped early goes on only if it is given more patience."""
    before = stored.get("settings", {}).get("early_stopping")
    stopped = "finished" in stored and "stopped_early" in stored and before
    return is_finished(stored, job) or bool(stopped and job.early_stopping and job.early_stopping <= before)


def describe_end(folder: RunFolder, stored: Mapping[str, Any]) -> str:
    text = f"this run has finished already, at step {stored['finished']['steps']}"
    if reason := stored.get("stopped_early"):
        text += f", since {reason} (to go on, raise --early-stopping or leave it out)"
    return f"{text}; {where_the_models_are(folder)}"


def where_the_models_are(folder: RunFolder) -> str:
    text = f"the model is in {folder.model}"
    if best := score_of(folder.best.path):
        text += f", and the best, with {best}, in {folder.best.path}"
        lost = score_of(folder.best.discarded)
        if lost and lost.metric == best.metric and lost.merit > best.merit:
            text += f". {folder.best.discarded} has a better one from before a restart, with {lost}"
    return text
