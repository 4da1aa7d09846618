"""The defaults for a GPU give way to the user's options that would contradict them."""

import pytest
import torch

from asyncrl import ConfigError, Lora
from asyncrl.actors import Generator
from asyncrl.engines import EngineSettings
from asyncrl.models import loading

pytestmark = pytest.mark.vllm


def test_lora_in_fp32_is_refused_on_a_gpu(tiny):
    from asyncrl.engines.vllm_options import engine_options

    settings = EngineSettings(spec=Generator(tiny()), gpu=True, dtype="float32", lora=Lora(4))
    with pytest.raises(ConfigError, match="LoRA only in bf16"):
        engine_options(settings, loading.skeleton(tiny(), torch.float32, {}))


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
