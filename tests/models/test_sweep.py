"""Every causal family of the installed transformers is either refused before the run, or computed rightly."""

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from asyncrl import ConfigError, Lora
from asyncrl.models.hub import read_shape
from tests.helpers import parity
from tests.helpers.families import randomise
from tests.helpers.tiny_models import BOS, EOS, VOCABULARY, plain_logprobs, save_with_tokenizer
from tests.helpers.trainers import trainer_for

pytestmark = pytest.mark.slow

ALSO = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "mistral3", "llava", "idefics3")  # only as vision-language
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    512: "max_position_embeddings n_positions max_seq_len",
    64: """hidden_size n_embd d_model embed_dim word_embed_proj_dim embedding_size out_hidden_size lru_width
        intermediate_size n_inner ffn_dim ffn_hidden_size d_ff decoder_ffn_dim dff intermediate_size_mlp
        shared_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size
        dense_intermediate_size prefix_dense_intermediate_size attention_hidden_size""",
    32: """moe_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank mamba_d_head mamba_head_dim
        index_n_heads""",
    16: """head_dim global_head_dim v_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim
        sliding_window attention_chunk_size attention_window_size window_size state_size ssm_state_size
        mamba_d_state chunk_size mamba_chunk_size hidden_size_per_layer_input rotary_dim qk_rope_head_dim
        index_head_dim index_topk swa_head_dim swa_v_head_dim kv_channels""",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head n_heads
        num_heads decoder_attention_heads num_key_value_heads linear_num_key_heads linear_num_value_heads
        mamba_n_heads mamba_num_heads num_experts num_local_experts n_routed_experts moe_num_experts""",
    2: "num_experts_per_tok moe_k moe_topk final_logit_softcapping attn_logit_softcapping logits_scaling",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace depth",
    0: "num_kv_shared_layers",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}
TINY |= {"pad_token_id": EOS, "bos_token_id": BOS, "eos_token_id": EOS, "is_decoder": True}
TINY |= {"use_sliding_window": True, "max_window_layers": 2, "logit_scale": 0.5}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 32},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "youtu": {"pad_token_id": None},  # loading would set its embedding to zero
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "use_mamba_kernels": False},
}


@pytest.fixture(autouse=True)
def _no_process_group_left():
    yield
    if torch.distributed.is_initialized():  # by a trainer that could not start
        torch.distributed.destroy_process_group()


def tiny_settings(kind):
    """Shrinks each setting that has a usual name, and keeps the type of each."""
    usual = kind()
    settings = {
        name: float(TINY[name]) if isinstance(value, float) or "softcap" in name else TINY[name]
        for name, value in vars(usual).items()
        if name in TINY and not isinstance(value, list) and name in kind.__dataclass_fields__
    }
    for name in usual.sub_configs:
        if part := getattr(usual, name, None):
            settings[name] = tiny_settings(type(part)) | {"model_type": part.model_type}
    if usual.model_type.startswith(("qwen2_5_vl", "qwen3_vl", "qwen3_5")) and usual.model_type.endswith(
        "text"
    ):
        half = int(8 * usual.rope_parameters.get("partial_rotary_factor", 1))
        settings["rope_parameters"] = usual.rope_parameters | {"mrope_section": [half - 2, 1, 1]}
    kinds = set(getattr(usual, "layer_types", None) or ())
    if len(kinds) > 1 and "layer_types" in kind.__dataclass_fields__:
        settings["layer_types"] = (sorted(kinds, reverse=True) * 4)[:4]
    return settings


def save_tiny(folder, family):
    torch.manual_seed(0)
    try:
        config = CONFIG_MAPPING[family](**tiny_settings(CONFIG_MAPPING[family]) | SPECIAL.get(family, {}))
        is_whole = type(config) in AutoModelForImageTextToText._model_mapping
        build = (AutoModelForImageTextToText if is_whole else AutoModelForCausalLM).from_config
        with torch.device("meta"):
            assert build(config).num_parameters() < 30e6
        model = randomise(build(config).eval())
        assert plain_logprobs(model, range(10, 110)).isfinite().all()
        return save_with_tokenizer(model, folder)
    except Exception as error:
        pytest.skip(f"these sizes give no working model: {error!r:.100}")


@pytest.mark.parametrize("family", [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *ALSO])
async def test_no_family_is_accepted_and_wrong(tmp_path, family, record_property):
    source = save_tiny(tmp_path / "source", family)
    for lora in (None, Lora(4, merge=True)):
        try:
            read_shape(source, {}, lora)
        except ConfigError as error:
            record_property("refused", str(error))
            continue
        with trainer_for(source, lora=lora) as trainer:
            trainer.export(str(tmp_path / "unchanged"))
            parity.assert_same_tensors(tmp_path / "unchanged", source)
            async with parity.engine_for(source, lora=lora) as engine:
                parity.step(trainer, 1e-2)
                await parity.send(trainer, engine, tmp_path)
                data = await parity.sample(engine)
            trainer.export(str(tmp_path / "trained"))
            record_property("paths", f"{trainer.path.why_plain} / {engine.why_plain}")
            assert max(parity.gaps(trainer, parity.load_own(tmp_path / "trained"), data)) < 2e-4
