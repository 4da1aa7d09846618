"""What --train-vision adds to the estimates of memory and of disk space."""

import pytest
import torch

from asyncrl.actors import Learner
from asyncrl.models import loading
from asyncrl.models.hub import ModelShape, read_shape
from asyncrl.pipelines.cluster.engine_memory import EngineMemory
from asyncrl.pipelines.cluster.memory_estimate import GIB, Memory, trained_by_rank, training_state
from asyncrl.pipelines.cluster.rank_memory import RankMemory
from asyncrl.pipelines.launch import _disk_needs

FROZEN, TRAINED = Learner("model"), Learner("model", train_vision=True)
TOWER, TOWER_ACTIVATIONS = 400_000_000, 4_000_000
SHAPE = ModelShape(
    28, 2048, 6144, 1024, 151_936, 2_000_000_000, frozen=TOWER, tower_activations=TOWER_ACTIVATIONS
)


def added(estimate):
    return estimate(TRAINED) - estimate(FROZEN)


@pytest.mark.parametrize("learner", [FROZEN, TRAINED], ids=["frozen", "trained"])
def test_the_parameters_that_are_counted_are_those_that_the_learner_trains(tiny_vlm, learner):
    shape, model = read_shape(tiny_vlm(), {}), loading.skeleton(tiny_vlm(), torch.float32, {})
    trained = loading.trained_parameters(model, vision=learner.train_vision)
    assert trained_by_rank(shape, learner, 1, 1) == sum(each.numel() for each in trained.values())
    assert min(shape.frozen, shape.tower_activations) > 0


def test_the_tower_gets_gradients_and_moments_and_is_sent_and_saved():
    assert added(lambda learner: sum(training_state(SHAPE, learner, 1, shards=4).values())) == 12 * TOWER // 4
    assert added(lambda learner: EngineMemory(SHAPE, learner, 1, 1, 80 * GIB).next_version) == 2 * TOWER
    assert added(lambda learner: _disk_needs(learner, SHAPE).checkpoint) == 12 * TOWER


def test_the_towers_activations_take_the_place_of_the_language_models_if_they_are_larger():
    frozen, trained = (Memory(SHAPE, each, False, 1, 0, recompute=True) for each in (FROZEN, TRAINED))
    assert frozen.activations < trained.activations == 2 * TOWER_ACTIVATIONS

    frozen, trained = (RankMemory(SHAPE, each, 1, 4, 4, recompute=True) for each in (FROZEN, TRAINED))
    assert "activations of the vision tower" not in frozen.tensors(4096)
    assert trained.tensors(4096)["activations of the vision tower"] == 2 * TOWER_ACTIVATIONS * 4096
    assert "activations" not in trained.tensors(4096)
    most = trained.most_tokens(80 * GIB)
    assert sum(trained.items(most).values()) <= 80 * GIB < sum(trained.items(most + 2).values())
