"""Router replay, and adapters for experts."""

import io

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import load_file

from asyncrl import Advantage, Lora, Loss, Policy, RunError, Sampling
from asyncrl.actors import Generator
from asyncrl.advantages import group_relative
from asyncrl.engines import EngineSettings
from asyncrl.losses import ppo
from asyncrl.models import loading
from asyncrl.models.lora import attach_lora, lora_tensors
from asyncrl.pipelines import preflight
from asyncrl.storage.run_folder import RunFolder
from asyncrl.testing.fakes import ScriptedEngine
from asyncrl.training.batching import prepare
from asyncrl.training.packing import pack_for_ranks
from asyncrl.wire import GroupResult
from tests.helpers.batches import make_group
from tests.helpers.families import FAMILIES, MIXTURES, save_family
from tests.helpers.runs import Run, pipeline
from tests.helpers.tiny_models import load, plain_logprobs
from tests.helpers.trainers import trainer_for


def routed_differently(model, tokens):
    """Samples as an engine might that chose other experts: here, each router's worst. Returns its choices."""
    chosen = np.zeros((len(tokens) - 1, model.config.get_text_config().num_hidden_layers, 2), np.uint8)
    layers = (int(name.split(".")[-3]) for name, _ in model.named_modules() if name.endswith(".experts"))
    topk = torch.topk

    def worst(scores, k, *args, **options):
        if k != 2 or scores.ndim != 2:
            return topk(scores, k, *args, **options)
        indices = topk(scores, k, largest=False).indices
        chosen[:, next(layers)] = indices[:-1]
        return torch.return_types.topk((scores.gather(1, indices), indices))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "topk", worst)
        return plain_logprobs(model, tokens), chosen


def with_experts(trajectory, experts):
    np.save(file := io.BytesIO(), experts)
    return replace(trajectory, sequences=(replace(trajectory.sequences[0], experts=file.getvalue()),))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("glm4_moe", "gpt_oss")))
        for name in MIXTURES
    ],
)
def test_the_learner_computes_the_gradient_of_the_experts_that_the_engine_chose(tmp_path, family, recompute):
    source = save_family(tmp_path, family, **{"n_group": 1} if family in ("glm4_moe", "deepseek_v3") else {})
    model, group = loading.load_model(source, torch.float32, {}), make_group([7, 12, 20], [0, 1, 1])
    trajectories, total = [], 0
    for number, each in enumerate(group.trajectories):
        [sequence] = each.sequences
        logprobs, experts = routed_differently(model, sequence.tokens)
        assert (logprobs - plain_logprobs(model, sequence.tokens)).abs().max() > 0.01
        total += (number + 1) * logprobs[sequence.mask[1:]].sum()
        trajectories.append(with_experts(each, experts))
    total.backward()

    sent = GroupResult(group.lease, "finished").holding(replace(group, trajectories=tuple(trajectories)))
    data = prepare([sent.open()], Advantage(group_relative), ppo())
    for number, datum in enumerate(data):
        datum.columns["weights"][:] = number + 1
    with trainer_for(source, activation_checkpointing=recompute) as trainer:
        for budget in (1, 1000):
            trainer.forward_backward(pack_for_ranks(data, budget, 1)[0], Loss(lambda logprobs, _: logprobs))
            gradient = {name: master.grad.full_tensor() for name, master in trainer._masters.items()}
            expected = {name: each.grad for name, each in loading.text_parameters(model).items()}
            torch.testing.assert_close(gradient, expected, atol=2e-3, rtol=1e-3)
            trainer._optimizer.zero_grad()


def test_a_sequence_without_usable_experts_is_routed_by_the_learner(tiny):
    group, model = make_group([4, 4, 4], [0, 1, 1], prompt=1), load(tiny("qwen3_moe"))
    none, unrecorded, shortened = group.trajectories
    trajectories = (
        none,
        with_experts(unrecorded, np.zeros((4, 2, 2), np.uint8)),
        with_experts(shortened, np.ones((9, 2, 2), np.uint8)),
    )
    data = prepare([replace(group, trajectories=trajectories)], Advantage(group_relative), ppo())
    with trainer_for(tiny("qwen3_moe")) as trainer:
        [logprobs] = trainer.forward(pack_for_ranks(data, 100, 1)[0])
    expected = torch.cat([plain_logprobs(model, datum.tokens) for datum in data])
    np.testing.assert_allclose(logprobs, expected.detach(), atol=1e-5)


def test_an_expert_whose_score_the_router_has_masked_is_not_replayed(tmp_path):
    """It would get a weight of zero."""
    config = FAMILIES["deepseek_v3"] | {"topk_method": "group_limited_greedy", "n_shared_experts": 1}
    source, group = save_family(tmp_path, "deepseek_v2", **config), make_group([9, 9], [0, 1], prompt=1)
    from_both_groups = np.tile(np.uint8([0, 7]), (9, 2, 1))
    group = replace(group, trajectories=tuple(with_experts(t, from_both_groups) for t in group.trajectories))
    data = prepare([group], Advantage(group_relative), ppo())
    with trainer_for(source) as trainer:
        [logprobs] = trainer.forward(pack_for_ranks(data, 100, 1)[0])
    expected = torch.cat([plain_logprobs(load(source), datum.tokens) for datum in data])
    np.testing.assert_allclose(logprobs, expected.detach(), atol=1e-4)


async def test_each_token_keeps_the_experts_of_the_turn_that_first_computed_it():
    class Numbering(ScriptedEngine):
        turn = 0

        async def sample(self, request):
            sample, self.turn = await super().sample(request), self.turn + 1
            return replace(
                sample, experts=np.full((len(request.prompt) + len(sample.tokens) - 1, 1, 1), self.turn)
            )

    policy = Policy(Numbering(EngineSettings(spec=Generator("scripted"))), Sampling(max_new_tokens=3), seed=0)
    first = await policy.sample([5, 6])
    second = await policy.sample([5, 6, *first.tokens, 7])
    [sequence] = policy.trajectory().sequences
    expected = [1] * (1 + len(first.tokens)) + [2] * (1 + len(second.tokens))
    assert np.load(io.BytesIO(sequence.experts)).ravel().tolist() == expected


async def test_a_run_of_the_first_release_keeps_the_expert_adapters_that_peft_gave_it(tmp_path):
    source = save_family(tmp_path / "source", "glm4_moe")
    then, now = (loading.skeleton(source, torch.float32, {}) for _ in range(2))
    short_names = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    inject_adapter_in_model(LoraConfig(r=4, lora_alpha=32, target_modules=short_names), then)
    attach_lora(now, Lora(4, experts=True), torch.float32)
    assert loading.shapes(lora_tensors(then)) == loading.shapes(lora_tensors(now))

    def graph(**lora):
        return pipeline(16, model=source, learner={"lora": Lora(4, **lora), "dtype": "float32"})

    await Run(graph(experts=True), tmp_path / "run", steps=1)
    with pytest.raises(RunError, match=r"also adapts .*experts.*would be lost"):
        await Run(graph(), tmp_path / "run", steps=2)
    preflight.keep_expert_adapters((resumed := graph())._graph, RunFolder(tmp_path / "run"))
    run = await Run(resumed, tmp_path / "run", steps=2)
    assert load_file(run.folder.model / "adapter_model.safetensors").keys() == lora_tensors(then).keys()
