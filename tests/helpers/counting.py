"""A scripted model whose weights are a list of its updates, and whose evaluations follow a script."""

import asyncio
import json
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

from asyncrl import Evaluation
from asyncrl.config.job import Job
from asyncrl.testing.fakes import ScriptedTrainer
from asyncrl.utils.event_loop import run_to_end
from tests.helpers.runs import Run, rows


class CountingTrainer(ScriptedTrainer):
    """Its weights are the learning rates of its updates."""

    def __init__(self, settings, seconds=0.01):
        super().__init__(settings, seconds)
        self.updates = []

    def optim_step(self, lr, max_grad_norm):
        self.updates.append(lr)
        return 1.0

    def save(self, folder):
        Path(folder, f"weights-{self._rank}").write_text(json.dumps(self.updates))

    export = save

    def load(self, folder):
        self.updates = weights(folder)


def weights(folder):
    return json.loads(Path(folder, "weights-0").read_text())


def counting(seconds=0.01, **learner):
    """The Learner's settings."""
    return {"trainer": partial(CountingTrainer, seconds=seconds), "lr": 1.0, "warmup_steps": 0} | learner


def scripted_evaluation(score, every=2, name="eval", seconds=0):
    """Version v earns score(v), and has the info `cost` of -score(v)."""

    async def rollout(row, policy):
        await asyncio.sleep(seconds)
        await policy.chat([{"role": "user", "content": row["prompt"]}])
        value = float(score(policy.trajectory().sequences[0].versions[0][0]))
        policy.info["cost"] = -value
        return value

    return Evaluation(rows(2), name, every=every, env=rollout)


@contextmanager
def without_ray():
    """Inside, `Pipeline.run` checks and prepares its folder as usual, and then runs in this process."""
    runs = []

    def launch(graph, job, shape, left_out, folder, record, *_):
        async def supervise():
            settings = {name: getattr(job, name) for name in Job.__struct_fields__}
            runs.append(Run(mock.Mock(_graph=graph), folder.path, record=record, **settings))
            runs[-1].folder._config = folder._config
            await runs[-1].supervisor.run()

        run_to_end(supervise())

    with mock.patch("asyncrl.pipelines.launch.launch", launch):
        yield runs
