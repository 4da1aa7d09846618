"""The FSDP trainer against the plain model: unsharded, unpacked, a sequence at a time."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from asyncrl import Advantage, Lora, Loss, losses
from asyncrl.advantages import group_relative
from asyncrl.losses import ppo
from asyncrl.training import logprobs as logprobs_module
from asyncrl.training import tree_attention
from asyncrl.training.batching import prepare
from asyncrl.training.packing import pack_for_ranks
from asyncrl.training.sharding import wrap_forwards
from tests.helpers.batches import make_group
from tests.helpers.snapshots import as_bytes, assemble
from tests.helpers.tiny_models import load, plain_logprobs
from tests.helpers.trainers import BATCHES, WITH_KL, on_ranks, packs_for, trainer_for

ARCHITECTURES = ["llama", "qwen2", "qwen3", "qwen3_moe", "gemma3_text"]


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def take_gradient(trainer):
    gradient = {name: whole(master.grad).cpu() for name, master in trainer._masters.items()}
    trainer._optimizer.zero_grad()
    return gradient


def plain_backward(model, batch, low=0.8, high=1.28, cap=5):
    """The default loss, written out again."""
    model.zero_grad()
    terms = []
    for group in BATCHES[batch]:
        rewards = torch.tensor(group.rewards)
        for trajectory, advantage in zip(group.trajectories, rewards - rewards.mean(), strict=True):
            a = advantage / (rewards.std() + 1e-6)
            for sequence in trajectory.sequences:
                logprobs = plain_logprobs(model, sequence.tokens, group.lease.sampling.temperature)
                ratio = (logprobs - torch.tensor(sequence.logprobs[1:]))[sequence.mask[1:]].exp()
                objective = torch.minimum(ratio * a, ratio.clamp(low, high) * a)
                terms.append(-(objective if a >= 0 else objective.clamp(min=cap * a)))
    torch.cat(terms).mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


WINDOWED = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("architecture", "config"), [*((name, {}) for name in ARCHITECTURES), ("qwen3", WINDOWED)]
)
def test_the_gradient_does_not_depend_on_packing_or_chunks(tiny, monkeypatch, architecture, config):
    folder = tiny(architecture, **config)
    with trainer_for(folder) as trainer:
        for batch in ("uneven", "agent"):
            expected = plain_backward(load(folder), batch)
            for budget, chunk in [(1, 1000), (40, 1000), (150, 1000), (1000, 1000), (1000, 7)]:
                monkeypatch.setattr(logprobs_module, "CHUNK_LOGITS", chunk * 320)
                trainer.forward_backward(packs_for(batch, budget), ppo())
                assert_close(take_gradient(trainer), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("config", [{}, WINDOWED])
@pytest.mark.parametrize("batch", ["uneven", "agent"])
def test_flash_attention_gives_the_plain_gradient(tiny, config, batch):
    folder = tiny("qwen3", **config)
    bounds = 0, 1e6, 1e6  # rounding could move a token across a narrower one
    expected = torch.cat([value.flatten() for value in plain_backward(load(folder), batch, *bounds).values()])
    with trainer_for(folder, gpu=True, dtype="bfloat16") as trainer:
        for budget in (1, 1000):
            trainer.forward_backward(packs_for(batch, budget), ppo(*bounds))
            gradient = torch.cat([value.flatten() for value in take_gradient(trainer).values()])
            assert (gradient - expected).norm() < 0.05 * expected.norm()


@pytest.mark.slow
def test_compiling_changes_nothing_under_lora_with_recomputing(tiny):
    results = []
    for compiled in (False, True):
        with trainer_for(tiny(), compile=compiled, lora=Lora(4), activation_checkpointing=True) as trainer:
            results.append(three_steps(trainer, 70))
    assert results[0] == pytest.approx(results[1], rel=1e-3)


@pytest.mark.slow
def test_compiling_changes_no_gradient(tiny, monkeypatch):
    monkeypatch.setattr(logprobs_module, "CHUNK_LOGITS", 7 * 320)
    with trainer_for(tiny(), compile=True) as trainer:
        trainer.forward_backward(packs_for("uneven", 70), ppo())
        assert_close(take_gradient(trainer), plain_backward(load(tiny()), "uneven"))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3_text"])
def test_layers_share_their_graphs_and_only_the_token_count_is_symbolic(tiny, monkeypatch, architecture):
    graphs = []
    backend = partial(torch.compile, backend=lambda graph, _, options: graphs.append(graph) or graph)
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 3} if "gemma" in architecture else {}
    with trainer_for(tiny(architecture, num_hidden_layers=6, **kinds)) as trainer:
        torch.compiler.reset()
        monkeypatch.setattr(torch, "compile", backend)
        monkeypatch.setattr(logprobs_module, "has_flash", lambda *_: True)
        monkeypatch.setattr(tree_attention, "_launch", lambda *_: None)
        wrap_forwards(trainer._logprob_model, compiled=True, recomputed=False)
        for budget in (40, 150, 1000):
            trainer.forward_backward(packs_for("agent", budget), ppo())
    assert len(graphs) == 1 + bool(kinds)
    for graph in graphs:
        [call] = (node for node in graph.graph.nodes if "tree_attention" in str(node.target))
        assert [type(size) for size in call.args[0].meta["example_value"].shape] == [torch.SymInt, int, int]


def test_a_packed_sequence_does_not_see_its_neighbour(tiny):
    def last_logprobs(seed):
        groups = [make_group([20, 9], [0, 1], seed=seed), make_group([6, 6], [0, 1], seed=9)]
        [logprobs] = trainer.forward(
            pack_for_ranks(prepare(groups, Advantage(group_relative), ppo()), 999, 1)[0]
        )
        return logprobs[-12:]

    with trainer_for(tiny()) as trainer:
        np.testing.assert_allclose(last_logprobs(1), last_logprobs(2), atol=1e-6)


LOSSES = {
    **{name: getattr(losses, name)() for name in ("decoupled_ppo", "truncated_is", "masked_is", "cispo")},
    "gspo": losses.gspo(0.97, 1.03),
    "kl": losses.with_kl(losses.with_reduction(ppo(), 60), 0.5),
}


def gradients_of_every_loss(trainer, budget, rank=0, ranks=1):
    """After an update, so that the weights differ from the reference and from the step's start."""
    shares, gradients = {}, {}
    for name, loss in LOSSES.items():
        data = prepare(BATCHES["uneven"], Advantage(group_relative), loss)
        shares[name] = packs = pack_for_ranks(data, budget, ranks)[rank]
        for pack, logprobs in zip(packs, trainer.forward(packs), strict=True):
            pack.columns["start_logprobs"] = logprobs
    with torch.no_grad():
        trainer._masters["model.norm.weight"].mul_(1.1)
    for name, loss in LOSSES.items():
        trainer.forward_backward(shares[name], loss, moved=True)
        gradients[name] = torch.cat([each.flatten() for each in take_gradient(trainer).values()]).numpy()
    return gradients


def three_steps(trainer, budget, rank=0, ranks=1):
    """Gives the gradient norms."""
    norms = []
    for _ in range(3):
        trainer.forward_backward(packs_for("uneven", budget, rank, ranks), losses.with_kl(ppo(), 0.1))
        norms.append(trainer.optim_step(1e-3, 0.1))
    return norms


def one_of_two_ranks(rank, places, folders, out):
    results = {}
    for folder in folders:
        with trainer_for(folder, rendezvous=next(places), rank=rank, ranks=2, threads=1) as trainer:
            for batch in BATCHES:
                trainer.forward_backward(packs_for(batch, 100, rank, 2), ppo())
                results[folder, batch] = {name: g.numpy() for name, g in take_gradient(trainer).items()}
            if folder != folders[0]:
                continue
            poisoned = Loss(lambda logprobs, batch: logprobs * (math.nan if rank else 1))
            trainer.forward_backward(packs_for("odd count", 100, rank, 2), poisoned)
            results["poisoned norm"] = trainer.optim_step(1e-2, 1.0)
            for _ in range(3):
                trainer.forward_backward(packs_for("uneven", 100, rank, 2), ppo())
                trainer.optim_step(1e-2, 0.1)
            results["snapshot"] = as_bytes(trainer.snapshot())
            trainer.export(out)
    with trainer_for(
        folders[0], rendezvous=next(places), rank=rank, ranks=2, threads=1, loss=WITH_KL
    ) as trainer:
        results["losses"] = gradients_of_every_loss(trainer, 40, rank, 2)
    settings = {"lora": Lora(4, merge=True), "activation_checkpointing": True, "offload_optimizer": True}
    with trainer_for(
        folders[0], rendezvous=next(places), rank=rank, ranks=2, threads=1, **settings
    ) as trainer:
        results["lora"] = three_steps(trainer, 40, rank, 2)
        trainer.save(f"{out}-checkpoint")
        trainer.export(f"{out}-merged")
    return results


@pytest.fixture(scope="module")
def two_ranks(tiny, tmp_path_factory):
    out = str(tmp_path_factory.mktemp("export") / "model")
    return on_ranks(2, one_of_two_ranks, [tiny(name) for name in ARCHITECTURES], out), out


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_gradient_does_not_depend_on_the_ranks(tiny, two_ranks, architecture, batch):
    gradient = two_ranks[0][0][tiny(architecture), batch]
    expected = plain_backward(load(tiny(architecture)), batch)
    assert_close({name: torch.tensor(value) for name, value in gradient.items()}, expected)


def test_no_loss_depends_on_the_packing_or_the_ranks(tiny, two_ranks):
    with trainer_for(tiny(), loss=WITH_KL) as trainer:
        expected = gradients_of_every_loss(trainer, 1000)
    for name, gradient in two_ranks[0][0]["losses"].items():
        assert np.abs(gradient).max() > 1e-3
        np.testing.assert_allclose(gradient, expected[name], atol=1e-5, err_msg=name)


def test_lora_does_not_depend_on_ranks_recomputing_or_offloading(tiny, two_ranks, tmp_path):
    results, out = two_ranks
    with trainer_for(tiny(), lora=Lora(4, merge=True)) as trainer:
        assert results[0]["lora"] == results[1]["lora"] == pytest.approx(three_steps(trainer, 1000), rel=1e-3)
        trainer.export(str(tmp_path / "own"))
        trainer.load(f"{out}-checkpoint")
        trainer.export(str(tmp_path / "loaded"))
    own, loaded, theirs = (
        plain_logprobs(load(folder), range(5, 40))
        for folder in (tmp_path / "own", tmp_path / "loaded", f"{out}-merged")
    )
    assert_close(own, theirs, 1e-3)
    assert_close(loaded, theirs)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_recomputing_and_offloading_change_nothing(tiny, architecture):
    results = []
    for frugal in (False, True):
        with trainer_for(
            tiny(architecture), loss=WITH_KL, activation_checkpointing=frugal, offload_optimizer=frugal
        ) as trainer:
            results.append(three_steps(trainer, 40))
    assert results[0] == pytest.approx(results[1], rel=1e-4)


def test_one_rank_saves_and_loads_without_a_collective(tiny, tmp_path, recwarn):
    with trainer_for(tiny()) as trainer:
        trainer.save(str(tmp_path))
        expected = three_steps(trainer, 1000)
        before = torch.distributed.group.WORLD._get_sequence_number_for_group()
        trainer.load(str(tmp_path))
        trainer.save(str(tmp_path / "again"))
        assert torch.distributed.group.WORLD._get_sequence_number_for_group() == before
        assert three_steps(trainer, 1000) == pytest.approx(expected)
    assert not [warning for warning in recwarn if "distributed" in str(warning.message)]


@pytest.mark.gpu
def test_a_step_gives_back_a_cache_that_has_outgrown_its_use(tiny):
    def step():
        trainer.forward_backward(packs_for("uneven"), ppo())
        trainer.optim_step(1e-3, None)
        return torch.cuda.memory_reserved() >> 20

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with trainer_for(tiny(), gpu=True) as trainer:
        torch.empty(1024 << 20, dtype=torch.uint8, device="cuda")
        assert step() >= 1024
        for mib in (1100, 1200):  # neither fits the block before it
            torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_reserved() >> 20 > 3000
        assert step() < 1500


def test_ranks_skip_a_bad_gradient_together_and_a_tied_head_stays_tied(tiny, two_ranks):
    results, out = two_ranks
    assert all(math.isnan(rank["poisoned norm"]) for rank in results)

    plain = load(tiny())
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-2, betas=(0.9, 0.99), weight_decay=0)
    for _ in range(3):
        plain_backward(plain, "uneven")
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()

    exported, tokens = load(out), range(5, 40)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert exported.generation_config.eos_token_id == [2, 3]
    assert_close(plain_logprobs(exported, tokens), plain_logprobs(plain, tokens), 1e-3)
    assert (plain_logprobs(exported, tokens) - plain_logprobs(load(tiny()), tokens)).abs().max() > 0.1
    snapshot = assemble([rank["snapshot"] for rank in results])
    assert_close(snapshot, {name: value.data for name, value in exported.named_parameters()}, 0)


def test_small_updates_to_a_bf16_model_are_not_rounded_away(tiny):
    with trainer_for(tiny(dtype=torch.bfloat16), dtype="bfloat16") as trainer:
        for _ in range(10):
            trainer.forward_backward(packs_for("one pack"), ppo())
            trainer.optim_step(1e-6, 1.0)
        norm = trainer._masters["model.norm.weight"]
        assert 5e-6 < (norm.full_tensor() - 1).abs().max() < 2e-5
        assert {norm.dtype, trainer._optimizer.state["model.norm.weight"]["exp_avg_sq"].dtype} == {
            torch.float32
        }
        assert trainer.snapshot().layout.dtype == "bfloat16"


def test_a_snapshot_is_a_copy_and_a_forward_pass_sees_the_newest_weights(tiny, tmp_path):
    packs = packs_for("one pack")
    with trainer_for(tiny()) as trainer:
        snapshot = trainer.snapshot()
        trainer.forward_backward(packs, ppo())
        trainer.forward(packs)
        trainer.optim_step(1e-2, None)
        [after] = trainer.forward(packs)
        trainer.export(str(tmp_path / "model"))
    first = {name: parameter.data for name, parameter in load(tiny()).named_parameters()}
    assert_close(assemble([as_bytes(snapshot)]), first, 0)
    tokens = BATCHES["one pack"][0].trajectories[0].sequences[0].tokens
    assert_close(torch.tensor(after[:3]), plain_logprobs(load(tmp_path / "model"), tokens)[-3:].detach())


def test_a_loss_is_given_what_it_needs(tiny):
    seen = []

    def spy(logprobs, batch):
        seen.append((logprobs.detach(), batch))
        return -logprobs - batch.entropy, {"one": torch.ones_like(logprobs)}

    loss = Loss(spy, ("rewards", "start_logprobs", "reference_logprobs", "entropy"))
    with trainer_for(tiny(), loss=WITH_KL) as trainer:
        for _ in range(2):
            totals = trainer.forward_backward(packs_for("one pack"), loss)
            trainer.optim_step(1e-2, None)
        with pytest.raises(ValueError, match="a value for each token"):
            trainer.forward_backward(packs_for("one pack"), Loss(lambda logprobs, batch: logprobs.mean()))
    (first, start), (second, batch) = seen
    assert_close(batch.reference_logprobs, first)
    assert_close(batch.start_logprobs, second)
    assert (second - first).min() > 0
    assert batch.boundaries.tolist() == [0, 3, 7]
    assert totals.metrics["one"] == 7
    prompt = torch.tensor(BATCHES["one pack"][0].trajectories[0].sequences[0].tokens[None, :5]).long()
    entropy = torch.distributions.Categorical(logits=load(tiny())(prompt).logits[0, -1]).entropy()
    assert_close(start.entropy[0], entropy)
