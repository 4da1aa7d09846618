"""The options that are chosen for vLLM. They give way to the user's own."""

import pytest
import torch

from asyncrl import ConfigError, Lora
from asyncrl.actors import Generator
from asyncrl.engines import EngineSettings
from asyncrl.models import loading
from tests.helpers.families import save_family

pytestmark = pytest.mark.vllm


def test_lora_in_fp32_is_refused_on_a_gpu(tiny):
    from asyncrl.engines.vllm_options import engine_options

    settings = EngineSettings(spec=Generator(tiny()), gpu=True, dtype="float32", lora=Lora(4))
    with pytest.raises(ConfigError, match="LoRA only in bf16"):
        engine_options(settings, loading.skeleton(tiny(), torch.float32, {}))


@pytest.mark.parametrize(("family", "caches"), [("qwen3", True), ("qwen3_5", False), ("lfm2", False)])
def test_on_a_cpu_a_recurrent_model_has_no_prefix_cache(tmp_path, family, caches):
    from asyncrl.engines.vllm_options import engine_options

    settings = EngineSettings(spec=Generator(folder := save_family(tmp_path, family)), dtype="bfloat16")
    chosen = engine_options(settings, loading.skeleton(folder, torch.float32, {}))
    assert chosen.get("enable_prefix_caching", True) == caches


@pytest.mark.parametrize(
    ("options", "sequences", "largest_graph"),
    [
        ({}, 1024, 1024),
        ({"max_num_seqs": 64}, 64, None),
        ({"max_num_seqs": 2048}, 2048, 2048),
        ({"max_num_batched_tokens": 512}, 512, None),
        ({"max_cudagraph_capture_size": 256}, 1024, None),
        ({"cudagraph_capture_sizes": [8]}, 1024, None),
    ],
)
def test_a_small_models_batch_and_its_cuda_graphs(tiny, options, sequences, largest_graph):
    from asyncrl.engines.vllm_options import engine_options

    settings = EngineSettings(spec=Generator(tiny(), options=options), gpu=True, dtype="bfloat16")
    chosen = engine_options(settings, loading.skeleton(tiny(), torch.float32, {}))
    assert chosen["max_num_seqs"] == sequences
    assert chosen["compilation_config"].get("max_cudagraph_capture_size") == largest_graph
