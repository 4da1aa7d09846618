"""The estimate for a rank, against the peak that is tracked on fake tensors. `-s` prints the figures."""

import pytest

from asyncrl import Lora, losses
from asyncrl.actors import Generator, Learner
from asyncrl.pipelines.cluster import rank_memory
from asyncrl.pipelines.cluster.memory_estimate import GIB
from asyncrl.pipelines.cluster.placement import Hardware, place
from asyncrl.pipelines.cluster.workload import BatchShape
from asyncrl.training import TrainerSettings, logprobs
from tests.helpers.fake_rank import full_pack, tracked_peak

slow = pytest.mark.slow
WITH_ENTROPY = losses.Loss(lambda logprobs, batch: logprobs + batch.entropy, needs={"entropy"})


def compare(shape, settings, pack=None):
    """Returns the estimate with all its items, having checked its tensors against the tracked peak."""
    spec, budget = settings.spec, settings.token_budget
    peak = tracked_peak(settings, pack or full_pack(budget))
    shards, recompute = settings.shards or spec.ranks, settings.activation_checkpointing
    memory = rank_memory.RankMemory(shape, spec, 1, spec.ranks, shards, recompute)
    tensors, total = sum(memory.tensors(budget).values()), sum(memory.items(budget).values())
    print(f"tracked {peak / GIB:.1f} GiB, estimated {tensors / GIB:.1f} ({tensors / peak - 1:+.1%})")
    assert peak <= tensors <= 1.1 * peak
    return total


@pytest.mark.parametrize(
    ("name", "budget", "learner", "resolved", "prompt"),
    [
        ("8B", 5120, {"ranks": 4}, {}, 2048),
        pytest.param("8B", 15360, {"ranks": 4}, {"activation_checkpointing": True}, 2048, marks=slow),
        pytest.param("Phi", 15360, {"ranks": 64}, {}, 2048, marks=slow),
        pytest.param("Gemma", 15360, {"ranks": 64}, {}, 0, marks=slow),
        pytest.param("Phi", 15360, {"ranks": 64}, {}, 0, marks=slow),
        pytest.param(
            "235B", 3072, {"ranks": 192}, {"shards": 96, "activation_checkpointing": True}, 0, marks=slow
        ),
        pytest.param("1.5B", 7680, {"ranks": 1, "lora": Lora()}, {}, 0, marks=slow),
        pytest.param("8B", 1536, {"ranks": 1}, {}, 0, marks=slow),
        pytest.param("8B", 1536, {"ranks": 1}, {"activation_checkpointing": True}, 0, marks=slow),
        pytest.param("8B", 1536, {"ranks": 16}, {"shards": 8}, 0, marks=slow),
        pytest.param("8B", 1536, {"ranks": 4}, {"shards": 1}, 0, marks=slow),
        pytest.param("7B", 3072, {"ranks": 4, "loss": losses.with_kl(losses.ppo(), 0.1)}, {}, 0, marks=slow),
        pytest.param("1.5B", 3072, {"ranks": 2, "loss": WITH_ENTROPY}, {}, 0, marks=slow),
        pytest.param("30B", 15360, {"ranks": 8}, {}, 0, marks=slow),
        pytest.param("30B", 7680, {"ranks": 16, "lora": Lora(experts=True)}, {}, 0, marks=slow),
        pytest.param(
            "8B", 15360, {"ranks": 4, "lora": Lora()}, {"activation_checkpointing": True}, 0, marks=slow
        ),
    ],
)
def test_the_estimate_is_just_above_the_peak(published, name, budget, learner, resolved, prompt):
    """With few layers the training state is small, so it cannot hide an error in the other items."""
    folder, shape = published(name, learner.get("lora"), num_hidden_layers=4)
    settings = TrainerSettings(spec=Learner(folder, **learner), token_budget=budget, **resolved)
    compare(shape, settings, full_pack(budget, prompt))


@slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("name", "gpus"), [("8B", 8), ("32B", 32), ("235B", 256), ("8B", 64), ("Gemma", 16)])
def test_the_planned_settings_fit(published, name, gpus):
    (folder, shape), batch = published(name), BatchShape()
    learner, hardware = Learner(folder), Hardware(16, gpus, 80 * GIB)
    placement = place(Generator(folder), learner, 0, shape, hardware, batch.longest, batch=batch)
    total = compare(shape, placement.trainer_settings(learner, 0, 0))
    print(f"{name} on {gpus}: {total / GIB:.1f} GiB with CUDA and fragmentation; {placement}")
    assert total <= hardware.gpu_bytes


def test_the_chunk_of_logits_is_the_learners():
    assert rank_memory.CHUNK_LOGITS == logprobs.CHUNK_LOGITS
