"""Restores the ranking from a run's folder, so that checkpoints need not hold it."""

from collections.abc import Sequence

from asyncrl.config.evaluation import Evaluation
from asyncrl.config.job import Job
from asyncrl.scheduling.ranking import Ranking, criterion_of
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.run_folder import RunFolder


def restore_ranking(
    job: Job, evaluations: Sequence[Evaluation], folder: RunFolder, checkpoint: Checkpoint | None
) -> Ranking:
    logged = folder.results(checkpoint.version) if checkpoint else []
    return Ranking(criterion_of(job, evaluations), job.early_stopping, folder.first_version(), logged)
