"""Frozen models, called from environments, rewards and stages."""

import asyncio
import json
import random
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from asyncrl import ConfigError, Sampling, SingleTurn
from asyncrl.actors import Map, Model
from asyncrl.config.changes import changes
from asyncrl.pipelines.starting_model import resolve_model
from asyncrl.testing import run_scripted
from asyncrl.testing.fakes import ScriptedEngine
from tests.helpers.adapters import save_adapter
from tests.helpers.runs import Run, engine, pipeline, record_of
from tests.helpers.tiny_models import load, plain_logprobs

SHORT = Sampling(max_new_tokens=5)


def judge_of(replicas=1, seconds=0.004, **settings):
    fake = engine(seconds=lambda _: seconds)
    return Model("judge", replicas, sampling=SHORT, **fake | settings)


def judged(judge, caller="reward", size=12, **settings):
    """A pipeline whose reward is the judge's digits, as a fraction."""

    async def ask(text):
        return int((await judge.chat(text)).text) / 1e5

    async def reward(completion, row):
        return await ask(completion)

    async def rollout(row, policy):
        return await ask((await policy.chat(row["prompt"])).text)

    async def stage(group):
        return group.scored([await ask(each.text) for each in group.trajectories])

    def stage_in_thread(group):
        return asyncio.run(stage(group))

    stages = [Map(locals()[caller])] if caller.startswith("stage") else []
    env = {"reward": SingleTurn(reward), "rollout": rollout}.get(caller, SingleTurn())
    graph = pipeline(size, *stages, env=env, retries=0, **settings)
    graph.add(judge)
    return graph


@pytest.mark.parametrize("caller", ["reward", "rollout", "stage", "stage_in_thread"])
async def test_each_kind_of_user_code_can_call_it(tmp_path, caller):
    run = await Run(judged(judge_of(), caller), tmp_path)
    assert run.outcomes == {"trained": 12}
    assert all(0 < line["reward_mean"] < 1 and line["groups_varied"] == 2 for line in run.metrics)
    assert [line["completion_tokens"] for line in run.metrics] == [2 * 4 * 8] * 6  # none are the judge's


@pytest.mark.parametrize("caller", ["reward", "stage"])
@pytest.mark.parametrize(("replicas", "name"), [(1, "judge"), (2, "judge[1]")])
async def test_a_dead_replica_is_replaced_and_no_call_is_lost(
    simulated_clock, tmp_path, caller, replicas, name
):
    run = Run(judged(judge_of(replicas), caller, 40), tmp_path, max_restarts=1)
    task = await run.reach(4)
    run.actor_set.actors[name].die()
    await task
    assert run.outcomes == {"trained": 40}
    assert sum(line["episodes_lost"] for line in run.metrics) == 0
    assert run.metrics[-1]["rows_leased"] <= 40
    assert [warning.split()[0] for warning in run.warnings] == [name]


@pytest.mark.parametrize("seed", range(4))
async def test_random_deaths_of_models_generators_and_stages_cost_no_row(simulated_clock, tmp_path, seed):
    rng, graph = random.Random(seed), judged(judge_of(2), "stage", 40, generator={"replicas": 2})
    run = Run(graph, tmp_path, max_restarts=1000)
    task = await run.reach(1)
    while not task.done() and len(run.warnings) < 30:
        name = rng.choice(["judge[0]", "judge[1]", "judge[0]", "generator[0]", "stage"])
        run.actor_set.actors[name].die()
        await asyncio.sleep(rng.uniform(0, 0.03))
    await task
    assert run.outcomes == {"trained": 40}
    assert len(run.warnings) > 3


class BreaksOnce(ScriptedEngine):
    """As vLLM does, it fails its requests before its `run` notices."""

    def __init__(self, settings, calls):
        super().__init__(settings)
        self.calls, self.is_broken = calls, False

    async def run(self):
        while not self.is_broken:  # noqa: ASYNC110
            await asyncio.sleep(1)
        raise RuntimeError("the GPU fell off the bus")

    async def sample(self, request):
        self.calls.append(request)
        self.is_broken |= len(self.calls) == 20
        if self.is_broken:
            raise RuntimeError("the engine is dead")
        return await super().sample(request)


async def test_calls_that_an_engine_breaks_in_go_to_its_replacement(simulated_clock, tmp_path):
    run = await Run(judged(judge_of(engine=partial(BreaksOnce, calls=[]))), tmp_path, max_restarts=1)
    assert sum(line["episodes_lost"] for line in run.metrics) == 0
    [warning] = run.warnings
    assert "fell off the bus" in warning


async def test_a_frozen_replica_is_replaced(simulated_clock, tmp_path):
    delays = iter([1e9])

    def first_hangs(settings):
        delay = next(delays, 0.01)
        return ScriptedEngine(settings, seconds=lambda _: delay)

    graph = judged(judge_of(engine=first_hangs), generator={"timeout": 1e4})
    run = Run(graph, tmp_path, max_restarts=1, stall_timeout=1e4)
    run.seconds = 1e4
    assert (await run).outcomes == {"trained": 12}
    assert run.warnings[0].startswith("judge froze")


async def test_calls_are_spread_over_the_replicas(simulated_clock, tmp_path):
    counts = []

    def counting(settings):
        counts.append(calls := [])
        return ScriptedEngine(settings, seconds=lambda prompt: calls.append(prompt) or 0.01)

    await Run(judged(judge_of(3, engine=counting), size=30), tmp_path)
    assert sum(map(len, counts)) == 120
    assert min(map(len, counts)) >= 30


async def test_a_prompt_too_long_for_it_is_not_taken_for_the_episodes_own_limit(tmp_path):
    judge = judge_of()

    async def rollout(row, policy):
        await policy.chat("hello")
        with policy.until_limit(), pytest.raises(ValueError, match=r"^the Model judge: the prompt has"):
            await judge.chat("x" * (1 << 20))
        return random.random()

    graph = pipeline(2, env=rollout)
    graph.add(judge)
    assert (await Run(graph, tmp_path)).outcomes == {"trained": 2}


def test_a_scripted_run_answers_for_it_and_its_reward_passes_the_trial():
    judge = Model("a/large-judge")

    async def reward(completion, row):
        async with asyncio.TaskGroup() as tasks:
            verdict = tasks.create_task(judge.chat(f"grade {completion}"))
        return len(verdict.result().text)

    graph = pipeline(2, env=SingleTurn(reward))
    graph.add(judge)
    history = run_scripted(graph, lambda messages: "good" if "grade" in messages[0]["content"] else "7")
    assert history.metrics[0]["reward_mean"] == 4


def test_a_model_that_was_not_added_is_refused_before_the_run():
    judge = Model("judge")

    async def reward(completion, row):
        return len((await judge.chat(completion)).text)

    with pytest.raises(ConfigError, match="the Model judge is not in the pipeline; add it"):
        run_scripted(pipeline(2, env=SingleTurn(reward)))


def test_a_reward_that_is_not_async_is_told_why_it_cannot_call():
    judge = Model("judge")
    graph = pipeline(2, env=SingleTurn(lambda completion, row: asyncio.run(judge.chat(completion))))
    graph.add(judge)
    with pytest.raises(ConfigError, match=r"can be called only from .* `async def`"):
        run_scripted(graph)


def test_wrong_settings_and_wiring_are_refused():
    graph = pipeline(2)
    judge = graph.add(Model("a/judge"))
    with pytest.raises(ConfigError, match="has a Model named judge; give one a name="):
        graph.add(Model("b/judge"))
    with pytest.raises(ConfigError, match="judge has no edges"):
        graph.connect(judge, graph.add(Map(print)))
    for kind in (partial(Model, "judge"), partial(Map, print)):
        with pytest.raises(ConfigError, match=r"a whole number, or a fraction .* not 1\.5"):
            kind(gpus=1.5)


async def scores_in_a_run(student, teacher, out):
    found = []

    async def teach(group):
        tokens = group.trajectories[0].sequences[0].tokens
        try:
            found.append((tokens, await teacher.score(tokens)))
        except ValueError as error:
            found.append((tokens, error))
        return group

    graph = pipeline(2, Map(teach), model=student)
    graph.add(teacher)
    await Run(graph, out)
    return found


async def test_its_scores_are_those_of_transformers(tiny, tmp_path):
    teacher = tiny(initializer_range=0.3)
    model = AutoModelForCausalLM.from_pretrained(teacher)
    found = await scores_in_a_run(tiny(), Model(teacher, dtype="float32"), tmp_path)
    assert len(found) == 2
    for tokens, logprobs in found:
        ids = torch.tensor(tokens, dtype=torch.long)
        expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        np.testing.assert_allclose(logprobs, [0, *expected.tolist()], atol=1e-4)


@pytest.mark.parametrize(
    "kind", ["transformers", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.slow])]
)
async def test_it_serves_the_adapter_of_a_runs_folder(tiny, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(Run, "seconds", 600)
    adapter = save_adapter(tmp_path / "teacher/model", tiny())
    (tmp_path / "teacher/run.json").write_text("{}")
    options = {"enforce_eager": True} if kind == "vllm" else {}
    teacher = Model(str(tmp_path / "teacher"), engine=kind, dtype="float32", options=options)
    [(tokens, logprobs), _] = await scores_in_a_run(tiny(), teacher, tmp_path / "run")
    expected = plain_logprobs(PeftModel.from_pretrained(load(tiny()), adapter), tokens)
    np.testing.assert_allclose(logprobs[1:], expected.tolist(), atol=1e-3)


def test_an_adapter_is_served_on_the_revision_that_it_was_trained_on(tiny, tmp_path):
    graph = judged(Model(save_adapter(tmp_path, tiny(), revision="v1")))
    assert resolve_model(graph._graph).the(Model).options == {"revision": "v1"}


async def test_it_refuses_to_score_tokens_that_mean_something_else_to_it(tiny, tmp_path):
    teacher = tmp_path / "teacher"
    AutoModelForCausalLM.from_pretrained(tiny()).save_pretrained(teacher)
    AutoTokenizer.from_pretrained(tiny()).save_pretrained(teacher)
    text = (teacher / "tokenizer.json").read_text()
    swapped = text.replace('"r":', '"\0":').replace('"o":', '"r":').replace('"\0":', '"o":')
    (teacher / "tokenizer.json").write_text(swapped)
    [(_, error), _] = await scores_in_a_run(tiny(), Model(str(teacher)), tmp_path / "run")
    assert "its tokenizer is not the policy's" in str(error)
    assert "is 'r' to the policy, and 'o' to it" in str(error)


def test_a_resume_notices_another_model_but_not_one_that_has_moved(tiny, tmp_path):
    def changed(old, new):
        before, now = (record_of(judged(each))["settings"] for each in (old, new))
        return changes(json.loads(json.dumps(before)), now, results_only=True)

    assert changed(Model("a/judge"), Model("b/judge")) == [
        "frozen_models was ['judge: a/judge'], and is now ['judge: b/judge']"
    ]
    assert changed(Model("a/small"), Model("a/large"))
    first, second = (save_adapter(tmp_path / str(seed), tiny(), seed=seed) for seed in range(2))
    moved = str(shutil.copytree(first, tmp_path / "moved"))
    assert changed(Model(first, name="judge"), Model(second, name="judge"))
    assert not changed(Model(first, name="judge"), Model(moved, name="judge"))
