"""What is known of a model before its weights load: its sizes, and whether it can be trained."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from asyncrl import ConfigError, Lora
from asyncrl.models import loading
from asyncrl.models.hub import read_shape
from tests.helpers.commands import TRAIN, call, make_project
from tests.helpers.families import FAMILIES, add_tensors, save_family
from tests.helpers.tiny_models import GPU


def shape_of_default(folder, family, lora=None, **config):
    """Most of transformers' default configs are those of a published model."""
    AutoConfig.for_model(family, **config).save_pretrained(folder)
    return read_shape(str(folder), {}, lora)


def test_a_llama_has_the_sizes_of_its_config(tmp_path):
    shape = shape_of_default(tmp_path, "llama", Lora(8), num_key_value_heads=8)
    assert (shape.layers, shape.hidden, shape.inner, shape.kv_width) == (32, 4096, 11008, 1024)
    assert shape.adapter_parameters == 32 * 8 * (2 * 2 * 4096 + 2 * (4096 + 1024) + 3 * (4096 + 11008))


def test_a_mixture_counts_all_experts_in_its_weights_and_the_active_ones_in_its_activations(tmp_path):
    shape = shape_of_default(tmp_path, "deepseek_v3")
    assert shape.parameters == pytest.approx(671e9, rel=0.01)
    assert 9 * 2048 < shape.inner < 100_000  # all experts together are 256 * 2048 wide
    assert shape.kv_width == (512 + 64) / 2


def test_a_hybrid_caches_keys_in_some_layers_and_a_state_in_the_others(tmp_path):
    shape = shape_of_default(tmp_path, "qwen3_5")
    assert shape.kv_width == 4 * 256 / 4
    assert shape.recurrent_state == 24 * 32 * 128 * 128
    assert 0.3e9 < shape.frozen < 0.6e9


def test_longrope_is_used_only_as_far_as_its_frequencies_stay_the_same(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    assert (
        shape_of_default(tmp_path, "phi3", max_position_embeddings=131072, rope_parameters=rope).context
        == 4096
    )
    assert read_shape(str(tmp_path), {}, trains=False).context == 131072


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_parameters_are_those_of_the_loaded_model(tmp_path, family):
    source = save_family(tmp_path, family)
    assert read_shape(source, {}).parameters == loading.load_model(source, torch.float32, {}).num_parameters()


def edited(source, folder, **changes):
    config = Path(shutil.copytree(source, folder), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return str(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama9"}, r"cannot read the model .*llama9.*upgrade transformers"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}, "set trust_remote_code"),
        ({"model_type": "vit"}, "of the type vit, which is not a causal language model"),
        ({"is_encoder_decoder": True}, "not a causal language model, by its config's is_encoder_decoder"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, r"quantized \(mxfp4\); train a bf16 copy"),
        ({"num_hidden_layers": 3}, r"lack model\.layers\.2\..*belongs to these weights"),
        ({"tie_word_embeddings": False}, r"lack lm_head\.weight"),
        ({"intermediate_size": 64}, "another shape"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_what_to_do(tiny, tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        read_shape(edited(tiny(), tmp_path / "model", **changes), {})


def test_lora_and_files_are_checked_too(tiny, tmp_path):
    with pytest.raises(ConfigError, match="has no experts"):
        read_shape(tiny(), {}, Lora(experts=True))
    folder = edited(tiny(), tmp_path / "model")
    add_tensors(folder, {"unused": torch.ones(1)})
    assert read_shape(folder, {}) == read_shape(tiny(), {})
    (weights := Path(folder, "model.safetensors")).write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(ConfigError, match="cannot be read"):
        read_shape(folder, {})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora-rank 4 --lora-targets query", "LoRA cannot adapt 'query' in Qwen3MoeForCausalLM"),
        pytest.param(
            "--lora-rank 4 --engine vllm",
            "only on a GPU; pass --engine transformers",
            marks=[pytest.mark.vllm, pytest.mark.slow, pytest.mark.skipif(GPU, reason="it works on a GPU")],
        ),
    ],
)
def test_a_dry_run_refuses_in_one_line(tiny, tmp_path, flags, message):
    done = call(
        [*TRAIN, *make_project(tmp_path), "--model", tiny("qwen3_moe"), *flags.split(), "--dry-run"], tmp_path
    )
    assert done.returncode
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
