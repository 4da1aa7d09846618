"""The checks that choose a path. They must find a wrong model in bf16 too, and with small logits."""

import pytest
import torch

from asyncrl import Advantage, ConfigError
from asyncrl.advantages import group_relative
from asyncrl.engines.decoder_check import choose_decoder
from asyncrl.losses import ppo
from asyncrl.models import fast_path, loading
from asyncrl.training import attention
from asyncrl.training.batching import prepare
from asyncrl.training.packing import as_rows, pack_for_ranks
from tests.helpers.batches import make_group
from tests.helpers.families import FAMILIES, save_family
from tests.helpers.runs import Run, pipeline
from tests.helpers.trainers import trainer_for

MASKED_WINDOW = {"use_sliding_window": True, "sliding_window": 4096, "max_position_embeddings": 8192}
MASKED_WINDOW |= {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}


def why_plain(folder, **settings):
    with trainer_for(folder, **{"dtype": "bfloat16"} | settings) as trainer:
        return trainer.path.why_plain


def engines_reason(folder):
    return choose_decoder(loading.load_model(folder, torch.bfloat16, {}))[1]


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "gemma3_text"])
def test_rounding_does_not_cost_a_model_the_fast_path(tiny, architecture):
    assert why_plain(tiny(architecture)) is None
    assert engines_reason(tiny(architecture)) is None


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_chooses_in_bf16_as_it_does_in_fp32(tmp_path, family):
    folder = save_family(tmp_path, family)
    assert engines_reason(folder) == choose_decoder(loading.load_model(folder, torch.float32, {}))[1]


def test_a_window_in_the_mask_is_found_however_long_it_is(tiny):
    folder = tiny("qwen2_moe", **MASKED_WINDOW)
    assert why_plain(folder) == engines_reason(folder) == "it applies its sliding window through a mask"


def test_an_unknown_soft_cap_is_found_though_the_logits_are_far_below_it(tiny, monkeypatch):
    folder = tiny("gemma3_text", final_logit_softcapping=30.0, initializer_range=0.02)
    assert why_plain(folder) is None
    monkeypatch.setattr(fast_path, "finish_logits", lambda config, logits: logits)
    assert why_plain(folder) == "it changes its logits after the LM head"


def test_unknown_layers_that_mix_tokens_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr(fast_path, "known_obstacle", lambda model: None)
    folder = save_family(tmp_path, "lfm2")
    assert why_plain(folder) == "packed sequences would see each other"
    assert engines_reason(folder) == "its logprobs change when sequences are batched"


def test_a_kernel_whose_window_is_one_too_long_is_found(tiny, monkeypatch):
    monkeypatch.setattr(attention, "causal_window_mask", lambda age, n: (age >= 0) & (age <= (n or 1000)))
    assert why_plain(tiny("gemma3_text")) == "its outputs change when sequences are packed"


def test_a_model_that_sees_later_tokens_is_refused(tiny):
    with pytest.raises(ConfigError, match="BertLMHeadModel is not a causal language model"):
        trainer_for(tiny("bert"))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("ranks", [1, 3])
def test_padded_rows_stay_within_the_budget(ranks):
    data = prepare(
        [make_group([5, 9, 30, 31, 200], [0, 1, 0, 1, 0], prompt=40)], Advantage(group_relative), ppo()
    )
    shares = pack_for_ranks(data, 150, ranks, padded=True)
    rows = [as_rows(pack)[0] for packs in shares for pack in packs if not pack.filler]
    assert len({len(packs) for packs in shares}) == 1
    assert sum(map(len, rows)) == 5
    assert all(each.size <= 150 or len(each) == 1 for each in rows)


async def test_a_run_says_which_path_it_takes(tiny, tmp_path):
    settings = {"lr": 1e-2, "warmup_steps": 0, "dtype": "float32"}
    folder = save_family(tmp_path / "source", "gemma2")
    run = await Run(pipeline(8, model=folder, learner=settings, max_staleness=0), tmp_path / "plain", steps=2)
    assert {
        f"the {who} takes the plain path (its attention has a soft cap)" for who in ("learner", "engine")
    } <= {*run.said}
    assert max(line["logprob_gap_max"] for line in run.metrics) < 1e-4
    assert not run.warnings

    run = await Run(pipeline(8, model=tiny(), learner=settings), tmp_path / "fast", steps=1)
    assert "the learner takes the fast path" in run.said


async def test_a_gap_that_rounding_does_not_explain_is_warned_of_at_the_first_step(tiny, tmp_path):
    other_epsilon = {"engine": "transformers", "options": {"rms_norm_eps": 1e-4}}
    graph = pipeline(8, model=tiny(), generator=other_epsilon, learner={"dtype": "float32"})
    run = await Run(graph, tmp_path, steps=1)
    assert run.metrics[0]["logprob_gap_mean"] < 0.05
    assert [text for text in run.warnings if "more than rounding explains" in text]
