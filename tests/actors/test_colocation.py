"""Pipelines in which the engine and the learner take turns."""

import asyncio
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from asyncrl import ConfigError, Evaluation, Lora, SingleTurn, losses
from asyncrl.actors import Generator, Learner
from asyncrl.models.hub import ModelShape
from asyncrl.pipelines.cluster.memory_estimate import GIB
from asyncrl.pipelines.cluster.placement import Hardware, place
from asyncrl.testing.fakes import ScriptedEngine, ScriptedTrainer
from tests.helpers.runs import Run, crash_at, pipeline, read, rows

QWEN = ModelShape(
    layers=28, hidden=1536, inner=8960, kv_width=256, vocabulary=151936, parameters=1_544_000_000
)


class FakeGpu:
    """A GPU with room for one. It notes every time that both were on it, or one worked without it."""

    def __init__(self):
        gpu = self
        self.holder, self.faults, self.turns = None, [], 0

        class Engine(ScriptedEngine):
            def __init__(self, settings):
                super().__init__(settings, seconds=lambda prompt: 0.002, load_seconds=0.005)
                gpu.move(gpu.holder if isinstance(gpu.holder, Engine) else None, self)

            async def sample(self, request):
                sample = await super().sample(request)
                gpu.move(self, self)
                return sample

            async def sleep(self):
                gpu.move(self, None)

            async def wake(self):
                gpu.move(self if gpu.holder is self else None, self)

        class Trainer(ScriptedTrainer):
            def __init__(self, settings):
                super().__init__(settings, seconds=0.15)
                gpu.holder = self

            def optim_step(self, *_):
                gpu.move(self, self)
                gpu.turns += 1
                return 0.0

            def offload(self):
                gpu.move(self, None)

            def restore(self):
                gpu.move(None, self)

        self.pipeline = partial(
            pipeline,
            40,
            generator={"engine": Engine, "timeout": 0.1},
            learner={"trainer": Trainer, "take_turns": True},
        )

    def move(self, old, new):
        if self.holder is not old:
            self.faults.append((self.holder, old, new))
        self.holder = new


async def test_only_one_holds_the_gpu_and_sleep_counts_toward_no_timeout(tmp_path):
    """A step takes longer than an episode may."""
    gpu = FakeGpu()
    run = await Run(
        gpu.pipeline(max_staleness=4, evaluations=[Evaluation(rows(3), every=2)]), tmp_path, steps=4
    )
    assert gpu.faults == []
    assert gpu.turns == 4
    assert run.outcomes == {"trained": 8}
    assert {(line["lag_max"], line["episodes_lost"]) for line in run.metrics} == {(0, 0)}
    assert [(line["version"], line["rows"]) for line in read(tmp_path, "evals")] == [(0, 3), (2, 3), (4, 3)]


async def test_an_engine_that_dies_asleep_is_replaced_after_the_step(tmp_path):
    gpu = FakeGpu()
    run = Run(gpu.pipeline(), tmp_path, steps=4, max_restarts=1)
    task = await run.reach(1)
    state = run.actor_set.leader._state
    while not isinstance(gpu.holder, ScriptedTrainer) or gpu.turns < 1 or state.version < 2:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    run.actor_set.actors["generator"].die()
    await task
    assert gpu.faults == []
    assert run.outcomes == {"trained": 8}
    assert len(run.warnings) == 1


async def test_a_run_that_ran_ahead_resumes_in_turns(tmp_path):
    await Run(
        pipeline(40, max_staleness=4, step_seconds=0.02, learner={"checkpoint_every": 1}), tmp_path, steps=2
    )
    gpu = FakeGpu()
    run = await Run(gpu.pipeline(max_staleness=4), tmp_path, steps=6)
    assert gpu.faults == []
    assert run.outcomes == {"trained": 12}


@pytest.mark.parametrize(
    "learner",
    [
        {"offload_optimizer": True, "loss": losses.with_kl(losses.ppo(), 0.1)},
        {"lora": Lora(4, merge=True), "activation_checkpointing": True},
    ],
    ids=["full", "lora"],
)
async def test_turns_change_no_weight_even_through_a_crash(tiny, tmp_path, learner):
    """Checkpoints and the export are written while the learner is offloaded."""

    def graph(turns):
        usual = {"lr": 1e-2, "dtype": "float32", "checkpoint_every": 1, "take_turns": turns}
        return pipeline(40, model=tiny(), max_staleness=0, learner=usual | learner)

    plain = await Run(graph(False), tmp_path / "plain", steps=4)
    await crash_at(Run(graph(True), tmp_path / "turns", steps=4), 2)
    torch.distributed.destroy_process_group()  # as the end of its process would
    turns = await Run(graph(True), tmp_path / "turns", steps=4)
    assert max(line["logprob_gap_max"] for line in turns.metrics) < 1e-4
    first, second = (load_file(run.folder.model / "model.safetensors") for run in (plain, turns))
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)


def test_turns_are_chosen_from_the_memory_estimates_and_can_be_forced():
    def placed(gib, replicas=None, **learner):
        generator = Generator("m", SingleTurn(), replicas, "transformers")
        return place(generator, Learner("m", **learner), 0, QWEN, Hardware(16, 1, gib * GIB), 1024)

    assert not placed(79).takes_turns
    assert not placed(23, lora=Lora()).takes_turns
    assert "taking turns (as asked)" in placed(79, take_turns=True).summary(1)
    chosen = placed(23, offload_optimizer=True)
    assert "taking turns (side by side, the learner needs about" in chosen.summary(1)
    assert chosen.cache_bytes < 23 * GIB - 2 * QWEN.parameters
    with pytest.raises(ConfigError, match=r"23\.0 GiB free; try"):
        placed(23, offload_optimizer=True, take_turns=False)
    with pytest.raises(ConfigError, match=r"too little even by turns; try .*--offload-optimizer"):
        placed(23)
    with pytest.raises(ConfigError, match="one engine and one rank"):
        placed(79, replicas=2, take_turns=True)
