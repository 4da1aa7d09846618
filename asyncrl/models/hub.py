"""Finds a model before any actor starts, and has it inspected. This file imports no torch."""

import json
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from asyncrl.config.lora import Lora
from asyncrl.errors import ConfigError, one_line
from asyncrl.models.folders import is_adapter, locate
from asyncrl.models.torch_process import call_in_subprocess

SMALL_MODEL = 7e8  # parameters; below this, one engine's Python cannot keep a GPU busy


class ModelShape(Struct, frozen=True):
    """Widths are means over the layers."""

    layers: int
    hidden: int
    inner: int  # the MLP's width, summed over a token's active experts
    kv_width: int
    vocabulary: int
    parameters: int
    context: int | None = None
    frozen: int = 0  # the parameters of vision and audio towers
    adapter_parameters: int = 0
    recurrent_state: int = 0  # the values that recurrent layers keep for a sequence
    heads: int = 1  # of attention; 1 if they are unknown
    kv_heads: int = 1
    query_width: int = 0
    normed_width: int = 0  # of the norms beyond a Llama layer's two, such as those of queries and keys
    scales_in_fp32: bool = False  # the norms do, and so they keep their result in fp32
    active_experts: int = 0
    adapted_width: int = 0  # the inputs of the linear layers that LoRA adapts
    largest_layer: int = 0  # in parameters, as are the next two
    largest_tensor: int = 0
    outside_layers: int = 0  # the embeddings, the head and any towers
    by_rows: tuple[tuple[int, int], ...] = ()  # a size of dimension 0, and the parameters of such tensors
    takes_images: bool = False
    tower_activations: int = 0  # the values that a trained vision tower keeps, for each token of one image

    @property
    def decode_batch(self) -> int:
        """The most sequences that vLLM decodes at once. A small model's step is mostly a fixed cost."""
        return 1024 if self.parameters < SMALL_MODEL else 512

    def shard(self, shards: int) -> int:
        """Returns the parameters on one rank. FSDP pads dimension 0 to a multiple of `shards`."""
        by_rows = self.by_rows or ((self.parameters, self.parameters),)
        return sum(count // rows * -(-rows // shards) for rows, count in by_rows)

    def activations(self, *, recompute: bool, lora: bool = False) -> int:
        """Returns how many values the learner keeps of each token, for the backward pass."""
        layer = (14 * self.hidden + 4 * self.inner) * (2 if lora else 1)
        return 2 * layer + self.layers * self.hidden if recompute else self.layers * layer


def read_shape(
    model: str,
    options: Mapping[str, Any],
    lora: Lora | None = None,
    *,
    trains: bool = True,
    checks_weights: bool = True,
) -> ModelShape:
    """Raises ConfigError if the model cannot be trained or, without `trains`, cannot be sampled from."""
    if not trains:
        model = locate(model)[0]
    elif is_adapter(model):
        raise ConfigError(f"{model} holds an adapter, and this needs a whole model, such as its base")
    path = _config_file(model, options)
    try:
        json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"the model {model} has no readable config.json ({type(error).__name__})") from None

    def inspect() -> ModelShape:
        from asyncrl.models.inspection import inspect_model

        return inspect_model(model, options, lora, trains, checks_weights)

    if "torch" in sys.modules:
        return inspect()
    return call_in_subprocess(inspect, f"the model {model} cannot be inspected")


def fingerprint_model(model: str, options: Mapping[str, Any]) -> str:
    """Identifies a hub model by name, and a folder (which may move) by its config and some weight bytes."""
    if not Path(model).is_dir():
        return f"{model}@{options['revision']}" if options.get("revision") else model
    checksum = 0
    for path in [*Path(model).glob("config.json"), *sorted(Path(model).glob("*.safetensors"))]:
        with path.open("rb") as file:
            for start in range(0, size := path.stat().st_size, max(size // 16, 1 << 16)):
                file.seek(start)
                checksum = zlib.crc32(file.read(1 << 16), checksum)
    return f"a folder with checksum {checksum:08x}"


def _config_file(model: str, options: Mapping[str, Any]) -> Path:
    if Path(model).is_dir():
        return Path(model, "config.json")
    from huggingface_hub import hf_hub_download

    try:
        revision, token = options.get("revision"), options.get("token")
        return Path(hf_hub_download(model, "config.json", revision=revision, token=token))
    except Exception as error:  # its network errors have no common base
        cause = one_line(error.__cause__ or error)
        fault = f"the model {model} is not a folder, and cannot be downloaded from the hub"
        advice = "; an adapter must be downloaded to a folder first" * ("404" in cause)
        raise ConfigError(f"{fault} ({cause}){advice}") from error
