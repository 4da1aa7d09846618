"""What a learner that is shown images checks as it starts and resumes."""

import pytest

from asyncrl.errors import RunError
from asyncrl.losses import ppo
from asyncrl.training import path_check
from tests.helpers.trainers import on_ranks, packs_for, trainer_for


def test_a_trained_tower_is_not_lost_by_resuming_without_it(tiny_vlm, tmp_path):
    """An untrained one, which older checkpoints hold, may be left out."""
    with trainer_for(tiny_vlm(), image_options={}, train_vision=True) as trainer:
        trainer.save(untrained := str(tmp_path / "untrained"))
        trainer.forward_backward(packs_for("one pack"), ppo())
        trainer.optim_step(1e-2, None)
        trainer.save(trained := str(tmp_path / "trained"))
        trainer.load(trained)
    with trainer_for(tiny_vlm()) as trainer:
        trainer.load(untrained)
        with pytest.raises(RunError, match="trained vision tower, which would be lost; pass --train-vision"):
            trainer.load(trained)


def _path_if_rank_1_disagrees(rank, places, source):
    compare = path_check._disagreement
    path_check._disagreement = lambda *given: compare(*given) or ("it rounds differently" if rank else None)
    with trainer_for(source, image_options={}, rank=rank, ranks=2, rendezvous=next(places)) as trainer:
        return trainer.path.why_plain


def test_ranks_follow_rank_0_through_the_comparisons_of_the_paths(tiny_vlm):
    assert on_ranks(2, _path_if_rank_1_disagrees, tiny_vlm()) == [None, None]
