"""With images, the engine, the learner and the model's own `forward` on its processor's output agree."""

import asyncio
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from asyncrl import Advantage, ConfigError, Lease, Lora, Sampling
from asyncrl.actors import Generator
from asyncrl.advantages import group_relative
from asyncrl.losses import ppo
from asyncrl.models.image_processor import ImageProcessor
from asyncrl.rollout.endpoint import Endpoints
from asyncrl.rollout.group import GroupRollout, RolloutContext
from asyncrl.training.batching import prepare
from asyncrl.training.packing import pack_for_ranks
from tests.helpers import parity
from tests.helpers.families import NO_TORCHVISION, WIDE_HEADS
from tests.helpers.tiny_models import GPU
from tests.helpers.trainers import new_rendezvous, on_ranks, trainer_for
from tests.helpers.vision import VISION_FAMILIES, picture, save_vision_model, user

TRAINING = {"frozen": {}, "tower": {"train_vision": True}, "lora": {"lora": Lora(4, merge=True)}}
FAST = ("qwen3_vl", "idefics3")  # on a CPU; Gemma 3 attends both ways within an image
QUICK = {("qwen3_5", "frozen"), ("qwen3_vl", "tower"), ("gemma3", "frozen"), ("idefics3", "lora")}
ON_VLLM = [
    pytest.mark.slow,
    pytest.mark.vllm,
    pytest.mark.skipif(NO_TORCHVISION, reason="vLLM needs torchvision for images"),
]
ROWS = [
    {"first": [picture(0), "Which?"]},
    {"first": [picture(1), "Which?"]},  # the same tokens
    {
        "first": ["This ", picture(2, 128, 40), " or ", picture(3, 50, 110), picture(0)],
        "then": [picture(4, 96, 64)],
    },
    {"first": ["No image."]},
    {"first": ["<image> <|image_pad|> <image_soft_token> <start_of_image> are text", picture(5)]},
]


async def look(row, policy):
    messages = [user(*row["first"])]
    reply = await policy.chat(messages)
    if "then" in row:
        reply = await policy.chat([*messages, reply.message, user(*row["then"], "And?")])
    return float(reply.tokens[0])


async def play(engine, rows=ROWS):
    """Returns the groups as the learner gets them."""
    context = RolloutContext.of(Generator("model"), engine, Endpoints())
    common = {"source": "", "epoch": 0, "group_size": 3, "sampling": Sampling(max_new_tokens=6)}
    leases = [Lease(id=n, index=n, row=row, seed=n, **common) for n, row in enumerate(rows)]
    results = await asyncio.gather(*(GroupRollout(each, look, context).result() for each in leases))
    assert [result.reason for result, _ in results] == [""] * len(rows)
    return [result.holding(group).open() for result, group in results]


def packed(trainer, groups, budget=10_000, ranks=1):
    data = prepare(groups, Advantage(group_relative), ppo())
    return pack_for_ranks(data, budget, ranks, padded=bool(trainer.path.why_plain))


def for_engine(kind):
    return {"images": True, "lora": TRAINING[kind].get("lora"), "trains_vision": kind == "tower"}


async def update_twice(trainer, engine, groups, folder):
    for _ in range(2):
        trainer.forward_backward(packed(trainer, groups)[0], ppo())
        assert trainer.optim_step(1e-2, None) > 0
        await parity.send(trainer, engine, folder)


def learner_gap(trainer, groups, summary=np.max):
    [[pack]] = packed(trainer, groups)
    return summary(np.abs(trainer.forward([pack])[0] - pack.columns["sampler_logprobs"]))


@torch.no_grad()
def own_gaps(folder, groups):
    """Of the engine to plain transformers, which cannot take an image's token as text."""
    model, processor = parity.load_own(folder), ImageProcessor(str(folder), {}, {})
    for group in groups:
        pictures = [
            each for each in group.row["first"] + group.row.get("then", []) if not isinstance(each, str)
        ]
        for sequence in (sequence for each in group.trajectories for sequence in each.sequences):
            tokens, shown = torch.tensor(sequence.tokens[None]).long(), pictures[: len(sequence.images)]
            inputs = processor.inputs(processor.syntax.placeholder * len(shown), shown) if shown else {}
            is_image = tokens == processor.syntax.token_id
            if shown and is_image.sum() != (inputs["input_ids"] == processor.syntax.token_id).sum():
                continue
            inputs |= {name: is_image.long() for name in inputs if name.endswith("token_type_ids")}
            logits = model(**inputs | {"input_ids": tokens, "attention_mask": None}).logits[0, :-1]
            logprobs = logits.log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0].numpy()
            yield np.abs(logprobs - sequence.logprobs[1:])[sequence.mask[1:]].max()


def cases():
    for family in VISION_FAMILIES:
        for kind in TRAINING:
            yield pytest.param(
                family, kind, "transformers", marks=[pytest.mark.slow] * ((family, kind) not in QUICK)
            )
            if family != "qwen3_5" and not (GPU and kind == "lora"):  # vLLM computes those only in bf16
                marks = [*ON_VLLM, *[pytest.mark.gpu] * (family == "gemma3")]
                yield pytest.param(family, kind, "vllm", marks=marks)


@pytest.mark.parametrize(("family", "kind", "engine_kind"), list(cases()))
async def test_all_agree_after_large_updates(tmp_path, tiny_vlm, family, kind, engine_kind):
    source, settings = tiny_vlm(family), TRAINING[kind]
    with trainer_for(source, image_options={}, **settings) as trainer:
        assert (trainer.path.why_plain is None) == (family in FAST), trainer.path.why_plain
        async with parity.engine_for(
            source, engine_kind, gpu=GPU and engine_kind == "vllm", **for_engine(kind)
        ) as engine:
            assert "recomputes" not in (getattr(engine, "why_plain", None) or "")
            first = await play(engine)
            await update_twice(trainer, engine, first, tmp_path)
            groups = await play(engine)
            sequence = groups[0].trajectories[0].sequences[0]
            other = groups[1].trajectories[0].sequences[0].images
            own, swapped = [
                await engine.score(sequence.tokens.tolist(), None, e) for e in (sequence.images, other)
            ]
        trainer.export(str(tmp_path / "trained"))

        assert learner_gap(trainer, groups) < 1e-4 < 0.1 < learner_gap(trainer, first)
        gaps = list(own_gaps(tmp_path / "trained", groups))
        assert len(gaps) >= 10 and max(gaps) < 1e-4

        mask = sequence.mask[1:]
        assert (
            np.abs(own - sequence.logprobs[1:])[mask].max() < 1e-4 < 0.01 < np.abs(own - swapped)[mask].max()
        )
        [datum, *_] = prepare(groups[:1], Advantage(group_relative), ppo())
        [in_learner] = trainer.forward(trainer.path.pack([replace(datum, images=other)], 1)[0])
        assert np.abs(in_learner - swapped[mask]).max() < 1e-4

    before, after = parity.stored_tensors(source), parity.stored_tensors(tmp_path / "trained")
    tower = [name for name in before if "vis" in name and name.endswith("weight")]
    assert {torch.equal(before[name], after[name]) for name in tower} == {kind != "tower"}


def bf16_cases():
    yield from (("qwen3_5", kind) for kind in TRAINING)
    yield from ((family, "lora") for family in VISION_FAMILIES if GPU and family != "qwen3_5")


@pytest.mark.parametrize(("family", "kind"), [pytest.param(*case, marks=ON_VLLM) for case in bf16_cases()])
async def test_vllm_and_the_learner_agree_in_bf16(tmp_path, family, kind):
    source = save_vision_model(tmp_path / "source", family, **{} if GPU else WIDE_HEADS)
    settings, bf16 = TRAINING[kind], {"gpu": GPU, "dtype": "bfloat16"}
    options = {"enforce_eager": True, "max_model_len": 512, "max_num_seqs": 8}
    with trainer_for(source, image_options={}, compile=False, **settings, **bf16) as trainer:
        async with parity.engine_for(source, "vllm", options, **for_engine(kind), **bf16) as engine:
            first = await play(engine)
            before = learner_gap(trainer, first, np.mean)
            sequence, other = (group.trajectories[0].sequences[0] for group in first[:2])
            swapped = await engine.score(sequence.tokens.tolist(), None, other.images)
            await update_twice(trainer, engine, first, tmp_path)
            groups = await play(engine)
        gap, stale = (learner_gap(trainer, each, np.mean) for each in (groups, first))
    by_swap = np.abs(swapped - sequence.logprobs[1:])[sequence.mask[1:]].mean()
    print(f"{family} {kind}: {gap=:.4f} {before=:.4f} {stale=:.4f} {by_swap=:.4f}")
    assert max(before, gap) < min(0.05, stale / 5) and before < by_swap / 2


@pytest.mark.parametrize("family", [pytest.param("gemma3", marks=ON_VLLM)])
async def test_vllm_on_a_cpu_refuses_attention_both_ways(tiny_vlm, family):
    with pytest.raises(ConfigError, match="only on a GPU; pass --engine transformers"):
        async with parity.engine_for(tiny_vlm(family), "vllm", images=True):
            pass


@pytest.mark.parametrize("family", [pytest.param("idefics3", marks=ON_VLLM)])
async def test_vllm_is_sent_the_image_of_a_refused_request_again(tiny_vlm, family):
    async with parity.engine_for(tiny_vlm(family), images=True) as engine:
        [group] = await play(engine, ROWS[:1])
    sequence = group.trajectories[0].sequences[0]
    tokens = sequence.tokens.tolist()
    async with parity.engine_for(tiny_vlm(family), "vllm", gpu=GPU, images=True) as engine:
        with pytest.raises(Exception, match="maximum model length"):
            await engine.score(tokens + tokens[-1:] * engine.context_length, None, sequence.images)
        logprobs = await engine.score(tokens, None, sequence.images)
    assert np.abs(logprobs - sequence.logprobs[1:])[sequence.mask[1:]].max() < 1e-4


@pytest.mark.parametrize("family", VISION_FAMILIES)
async def test_a_prompt_has_the_tokens_that_the_processor_gives_it(tiny_vlm, family):
    async with parity.engine_for(tiny_vlm(family), images=True) as engine:
        [group] = await play(engine, [row := {"first": ROWS[2]["first"]}])
    processor = ImageProcessor(tiny_vlm(family), {}, {})
    text = processor.processor.apply_chat_template([user(*row["first"])], add_generation_prompt=True)
    pictures = [each for each in row["first"] if not isinstance(each, str)]
    expected = processor.inputs(text, pictures)["input_ids"][0].tolist()
    sequence = group.trajectories[0].sequences[0]
    assert sequence.tokens[~sequence.mask].tolist() == expected
    for each in pictures:
        used = len(processor.inputs(processor.syntax.placeholder, [each])["input_ids"][0])
        assert used <= processor.count_tokens(each.size) <= used + 20


async def test_an_adapter_goes_on_with_the_image_options_that_it_was_trained_with(tiny_vlm, tmp_path):
    with trainer_for(tiny_vlm(), image_options={"do_image_splitting": False}, lora=Lora(4)) as trainer:
        trainer.export(str(tmp_path))
    counts = []
    for folder in (tiny_vlm(), str(tmp_path)):
        async with parity.engine_for(folder, images=True) as engine:
            counts.append(engine.chat.images(picture(0), "").count)
    assert counts == [20, 4]


@contextmanager
def counting_calls(model):
    calls, tower = [], next(each for name, each in model.base_model.named_children() if "vis" in name)
    with tower.register_forward_hook(lambda *_: calls.append(1)):
        yield calls


@pytest.mark.parametrize("fast_path", [True, False])
async def test_a_groups_image_is_processed_sent_and_encoded_once(tiny_vlm, monkeypatch, fast_path):
    async with parity.engine_for(tiny_vlm(), images=True, fast_path=fast_path) as engine:
        processed, process = [], ImageProcessor.__call__
        monkeypatch.setattr(ImageProcessor, "__call__", lambda *given: processed.append(1) or process(*given))
        with counting_calls(engine._model) as encoded:
            [group] = await play(engine, ROWS[:1])
        assert len(processed) == len(encoded) == 1
    assert len({id(each.sequences[0].images[0].pixels) for each in group.trajectories}) == 1
    with (
        trainer_for(tiny_vlm(), image_options={}, fast_path=fast_path) as trainer,
        counting_calls(trainer._logprob_model.model) as encoded,
    ):
        trainer.forward_backward(packed(trainer, [group])[0], ppo())
    assert len(encoded) == 1


def _gradient(rank, places, source, groups, ranks, budget):
    place = next(places) if places else new_rendezvous()
    with trainer_for(
        source, image_options={}, train_vision=True, rank=rank, ranks=ranks, rendezvous=place
    ) as trainer:
        trainer.forward_backward(packed(trainer, groups, budget, ranks)[rank], ppo())
        return {name: each.grad.full_tensor().numpy() for name, each in trainer._masters.items()}


async def test_the_towers_gradient_does_not_depend_on_packs_or_ranks(tiny_vlm):
    """On two ranks, one pack has images and the pack beside it has none."""
    async with parity.engine_for(source := tiny_vlm("qwen3_vl"), images=True) as engine:
        groups = await play(engine)
    whole = _gradient(0, None, source, groups, 1, 10_000)
    assert all(np.abs(each).max() > 0 for name, each in whole.items() if name.endswith("qkv.weight"))
    for name, each in on_ranks(2, _gradient, source, groups, 2, 100)[0].items():
        np.testing.assert_allclose(each, whole[name], atol=1e-5, err_msg=name)
