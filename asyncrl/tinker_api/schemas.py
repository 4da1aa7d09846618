"""The JSON that the SDK sends. Fields that are not named here are ignored, as a newer SDK may add some."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[int, Meta(gt=0, lt=1 << 32)]


class OfSession(Struct, kw_only=True):
    session_id: str


class OfModel(Struct, kw_only=True):
    model_id: str


class Call(OfModel, kw_only=True):
    """The fields that order a model's training calls."""

    seq_id: Annotated[int, Meta(ge=1)]


class Poll(Struct):
    request_id: str


class OfPath(Struct):
    tinker_path: str


class Optimizer(Struct):
    type: str = "adamw"


class LoraConfig(Struct):
    rank: int
    seed: int | None = None
    train_attn: bool = True
    train_mlp: bool = True


class NewModel(OfSession, kw_only=True):
    model_seq_id: Count
    base_model: str | None = None
    user_metadata: dict[str, Any] | None = None
    optimizer_config: Optimizer | None = None


class CreateModel(NewModel, kw_only=True):
    lora_config: LoraConfig | None = None


class LoadWeights(NewModel, kw_only=True):
    path: str
    optimizer: bool


class AdamParams(Struct):
    learning_rate: Annotated[float, Meta(ge=0)] = 1e-4
    beta1: Annotated[float, Meta(ge=0, lt=1)] = 0.9
    beta2: Annotated[float, Meta(ge=0, lt=1)] = 0.95
    eps: Annotated[float, Meta(gt=0)] = 1e-12
    weight_decay: Annotated[float, Meta(ge=0)] = 0.0
    grad_clip_norm: Annotated[float, Meta(ge=0)] = 0.0


class OptimStep(Struct):
    adam_params: AdamParams | None = None


class Save(Struct):
    path: str | None = None
    overwrite: bool = False
    ttl_seconds: Seconds | None = None
    user_metadata: dict[str, str] | None = None
    sampling_session_seq_id: Count | None = None
    kind: Literal["snapshot", "inflight"] = "snapshot"


class CreateSampler(OfSession, kw_only=True):
    sampling_session_seq_id: Count
    base_model: str | None = None
    model_path: str | None = None


class Chunk(Struct):
    type: str = "encoded_text"
    tokens: list[int] = []


class Prompt(Struct):
    chunks: list[Chunk]


class SamplingParams(Struct):
    max_tokens: int | None = None
    seed: int | None = None
    stop: str | list[str | int] | None = None
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0


class Sample(Struct, kw_only=True):
    sampling_session_id: str
    seq_id: Count
    prompt: Prompt
    sampling_params: SamplingParams
    num_samples: int = 1
    prompt_logprobs: bool | None = None
    prompt_logprobs_last_n: Annotated[int, Meta(ge=1)] | None = None
    topk_prompt_logprobs: int = 0
    topk_sample_logprobs: int = 0
    target_prompt_logprobs: Any = None
    prompt_alt_tokens_k: int = 0


class Page(Struct):
    offset: Count = 0
    limit: Count | None = None
