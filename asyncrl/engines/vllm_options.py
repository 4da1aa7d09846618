"""The options that vLLM is started with, for a model and a placement."""

from typing import Any

import torch

from asyncrl.engines import EngineSettings, vllm_scheduler
from asyncrl.engines.vllm_worker import WorkerExtension
from asyncrl.errors import require
from asyncrl.models import loading, lora
from asyncrl.models.delta_net import delta_net_layers
from asyncrl.models.experts import expert_modules
from asyncrl.models.folders import read_adapter_config, tokenizer_source
from asyncrl.models.sizes import shape_of

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_USUAL_GRAPH = 512  # the largest batch for which vLLM captures a CUDA graph by itself
_FOR_IMAGES = {
    "limit_mm_per_prompt": {"video": 0, "audio": 0},
    "skip_mm_profiling": True,  # it would encode the largest images that the model takes
    "mm_processor_cache_gb": 1,
}


def engine_options(settings: EngineSettings, model: Any) -> dict[str, Any]:
    """`model` is on the meta device. The user's options win over all but the last few."""
    options, device = settings.spec.options, torch.device("cuda" if settings.gpu else "cpu")
    dtype = loading.compute_dtype(settings.dtype, device)
    fault = "vLLM computes Gated DeltaNet only in bf16; pass --dtype bfloat16 or --engine transformers"
    require(dtype == torch.bfloat16 or not delta_net_layers(model), fault)
    chosen: dict[str, Any] = {"disable_log_stats": True, "stream_interval": 16, "use_tqdm_on_load": False}
    chosen |= _for_gpu(settings, model) if settings.gpu else _for_cpu(model)
    scheduler = vllm_scheduler.zeroing_scheduler if zeroes_blocks(settings) else vllm_scheduler.scheduler
    chosen["scheduler_cls"] = f"{scheduler.__module__}.{scheduler.__name__}"
    if length := settings.trains and loading.short_rope_length(model.config):
        fault = f"with LongRoPE, the learner and vLLM agree only if max_model_len is from 1 to {length}"
        require(0 < options.get("max_model_len", length) <= length, fault)
        chosen["max_model_len"] = length
    if settings.spec.images:
        chosen |= _FOR_IMAGES
    elif loading.takes_images(model.config) and not (
        settings.adapter and lora.adapts_towers(settings.adapter)
    ):
        chosen["language_model_only"] = True
    if settings.stored_adapter:
        chosen["tokenizer"] = tokenizer_source(settings.stored_adapter)
    if settings.cache_bytes and "gpu_memory_utilization" not in options:
        # Profiling free memory goes wrong while other engines start. The fraction is then only a check.
        chosen |= {"kv_cache_memory_bytes": settings.cache_bytes, "gpu_memory_utilization": 0.01}
    return (
        chosen
        | options
        | _for_lora(settings, model)
        | {
            "model": settings.spec.model,
            "dtype": str(dtype).removeprefix("torch."),
            "generation_config": "vllm",
            "logprobs_mode": "processed_logprobs",
            "worker_extension_cls": f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
        }
    )


def zeroes_blocks(settings: EngineSettings) -> bool:
    """A pipeline's requests all diverge together, so on a GPU it is spared the cost."""
    return bool(settings.slots) or not settings.gpu


def _for_cpu(model: Any) -> dict[str, Any]:
    is_gated = all(getattr(experts, "has_gate", True) for experts in expert_modules(model).values())
    require(is_gated, "vLLM computes experts without a gate only on a GPU; pass --engine transformers")
    # That kernel silently misreads the queries of LFM2 and of latent attention.
    options = {"enforce_eager": True, "compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}
    # To cache a recurrent state vLLM prefills in chunks, and its CPU build dies on those if there is a seed.
    layers = loading.text_setting(model.config, "layer_types") or ()
    is_recurrent = shape_of(model).recurrent_state or "conv" in layers
    return options | ({"enable_prefix_caching": False} if is_recurrent else {})


def _for_gpu(settings: EngineSettings, model: Any) -> dict[str, Any]:
    options, shape = settings.spec.options, shape_of(model)
    sequences = min(shape.decode_batch, options.get("max_num_batched_tokens") or shape.decode_batch)
    state, cache = shape.recurrent_state, options.get("kv_cache_memory_bytes", settings.cache_bytes)
    if state and cache:  # each sequence's fp32 state must have room
        sequences = max(1, min(sequences, cache // (4 * state)))
    sequences = options.get("max_num_seqs") or sequences
    more_graphs = sequences > _USUAL_GRAPH and not any("cudagraph_capture" in name for name in options)
    graphs = {"max_cudagraph_capture_size": sequences} if more_graphs else {}
    is_quantized = hasattr(model.config, "quantization_config") or "quantization" in options
    return {
        # Logits rounded to bf16 would widen the logprob gap, and the sampler needs them in fp32 anyway.
        "hf_overrides": {} if is_quantized else {"head_dtype": "float32"},
        # CUDA graphs give a decode step most of what compiling would, and start minutes sooner.
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", **graphs},
        "max_model_len": -1,
        "max_num_seqs": sequences,
        "enable_sleep_mode": settings.sleeps,
        "gdn_prefill_backend": "triton",  # the default compiles Gated DeltaNet's kernels with nvcc
        # It needs no repacking after an update, and reports its experts.
        "moe_backend": "auto" if hasattr(model.config, "quantization_config") else "triton",
    } | _for_router_replay(settings, model)


def _for_router_replay(settings: EngineSettings, model: Any) -> dict[str, Any]:
    """vLLM records experts only with this setting, one pipeline stage and a prefix cache."""
    options, has_setting = settings.spec.options, loading.text_setting(model.config, "num_experts_per_tok")
    possible = options.get("pipeline_parallel_size", 1) == 1 and options.get("enable_prefix_caching", True)
    wanted = settings.reports_experts and expert_modules(model) and has_setting
    return {"enable_return_routed_experts": True} if wanted and possible else {}


def _for_lora(settings: EngineSettings, model: Any) -> dict[str, Any]:
    if settings.stored_adapter:
        config = read_adapter_config(settings.stored_adapter)
        rank = max([config["r"], *(config.get("rank_pattern") or {}).values()])
        experts = bool(config.get("target_parameters"))
    elif settings.lora:
        experts = settings.lora.experts
        rank = settings.lora.rank * (2 if experts else 1)
    elif settings.slots:
        rank, experts = settings.slot_rank, False
    else:
        return {}
    fault = "vLLM applies LoRA to a mixture of experts only on a GPU; pass --engine transformers"
    require(settings.gpu or not expert_modules(model), fault)
    fault = "on a GPU, vLLM applies LoRA only in bf16; pass --dtype bfloat16 or --engine transformers"
    require(not settings.gpu or settings.dtype != "float32", fault)
    options: dict[str, Any] = {"enable_lora": True, "max_loras": settings.slots or 1}
    if settings.slots and not settings.gpu:
        # The CPU kernels apply the last slot to requests with no adapter, so that one must stay empty.
        options["max_loras"] += 1
    options["max_lora_rank"] = next(allowed for allowed in _LORA_RANKS if allowed >= rank)
    options["enable_mixed_moe_lora_format"] = experts  # without it, peft's stacked format fails an assertion
    if not settings.adapter or expert_modules(model):
        # Not the head: there, vLLM's CPU kernels cannot score a prompt beside another request.
        names = {*map(lora.short_name, lora.adaptable_layers(model)), *["experts"] * experts}
        options["lora_target_modules"] = sorted(names)
    return options
