from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from msgspec import structs

from asyncrl.advantages import Advantage, AdvantageFunction, group_relative
from asyncrl.config.automatic import AUTOMATIC, given
from asyncrl.config.lora import Lora, StoredLora
from asyncrl.config.lr_schedules import Schedule
from asyncrl.config.node import EdgeType, Node
from asyncrl.errors import require
from asyncrl.losses import Loss, ppo
from asyncrl.utils.schema import COUNT, COUNT_OR_ZERO, POSITIVE, POSITIVE_OR_ZERO, Setting

LR, LORA_LR_FACTOR = 3e-6, 10
LORA_LR = LR * LORA_LR_FACTOR


class Learner(Node, frozen=True, eq=False):
    """Trains `model` on each batch, with AdamW."""

    takes: ClassVar[EdgeType] = "batches"
    gives: ClassVar[EdgeType] = "weights"

    model: str
    ranks: Annotated[
        int, Setting("running", "FSDP ranks (default: as many as suit the GPUs)", COUNT, "learners")
    ] = AUTOMATIC
    lora: Lora | None = None
    lr: Annotated[
        float | None,
        Setting("training", "the learning rate (default: 3e-6; with LoRA, 3e-5)", POSITIVE_OR_ZERO),
    ] = None
    schedule: Annotated[
        Literal["constant", "linear", "cosine"] | Schedule,
        Setting("training", "after warm-up", flag="lr_schedule"),
    ] = "constant"
    updates_per_batch: Annotated[int, Setting("algorithm", "optimizer updates that share a batch", COUNT)] = 1
    warmup_steps: Annotated[int, Setting("training", "steps in which the rate rises", COUNT_OR_ZERO)] = 3
    max_grad_norm: Annotated[float | None, Setting("training", "clip to this norm, or none", POSITIVE)] = 1.0
    betas: Annotated[tuple[float, float], Setting("training", "AdamW's")] = (0.9, 0.99)
    weight_decay: Annotated[float, Setting("training", "AdamW's", POSITIVE_OR_ZERO)] = 0.0
    loss: Loss | Callable[..., Any] = ppo()
    advantage: Advantage | AdvantageFunction = Advantage(group_relative)
    mask_truncated: Annotated[bool, Setting("algorithm", "do not train on truncated completions")] = False
    truncation_penalty: Annotated[
        float, Setting("algorithm", "subtracted from a truncated completion's reward", POSITIVE_OR_ZERO)
    ] = 0.0
    token_budget: Annotated[
        int | None, Setting("running", "tokens in a micro-batch (default: what fits the GPU)", COUNT)
    ] = None
    dtype: Annotated[Literal["auto", "bfloat16", "float32"], Setting("running", "to compute in")] = "auto"
    compile: Annotated[bool | None, Setting("running", "torch.compile (default: where it helps)")] = None
    activation_checkpointing: bool | None = None  # None: only if the activations do not fit
    offload_optimizer: Annotated[bool, Setting("running", "keep Adam's moments in CPU memory")] = False
    take_turns: bool | None = None  # None: only if the engine and the learner do not fit one GPU together
    export_every: Annotated[int | None, Setting("output", "steps between models in exports/", COUNT)] = None
    checkpoint_every: Annotated[
        int, Setting("output", "steps between checkpoints; 0 keeps none", COUNT_OR_ZERO)
    ] = 25
    keep_checkpoints: Annotated[int, Setting("output", "how many of the newest are kept", COUNT)] = 2
    options: Annotated[dict[str, Any], Setting("running", "for from_pretrained", flag="model_options")] = {}
    trainer: Callable[..., Any] | None = None
    router_replay: Annotated[bool, Setting("algorithm", "use the experts that the engine chose")] = True
    fast_path: Annotated[bool, Setting("running", "pack sequences, if the model passes the check")] = True
    shards: Annotated[
        int | None,
        Setting("running", "ranks that share a copy of the model (default: a node's, if it fits)", COUNT),
    ] = None
    keep_best: Annotated[bool, Setting("output", "keep the model with the best evaluation in best/")] = False
    keep_exports: Annotated[
        int | None, Setting("output", "how many of the newest stay in exports/ (default: all)", COUNT)
    ] = None
    export_dtype: Annotated[
        Literal["float32", "bfloat16", "float16"], Setting("output", "of model/, best/ and exports/")
    ] = "float32"
    train_vision: Annotated[bool, Setting("images", "also train the vision tower")] = False

    def __post_init__(self) -> None:
        require(self.lora is None or isinstance(self.lora, Lora), f"lora must be a Lora, not {self.lora!r}")
        if self.lr is None:
            structs.force_setattr(self, "lr", LORA_LR if self.lora else LR)
        super().__post_init__()
        valid = all(0 <= beta < 1 for beta in self.betas)
        require(valid, f"betas must be from 0 to below 1, not {self.betas}")
        require(not {"dtype", "torch_dtype"} & set(self.options), "give dtype to Learner, not in its options")
        require(self.export_every or not self.keep_exports, "--keep-exports needs --export-every")
        require(not (self.lora and self.train_vision), "--train-vision needs full fine-tuning, not LoRA")
        if self.shards and given(self.ranks):
            require(self.ranks % self.shards == 0, f"{self.shards} shards do not divide {self.ranks} ranks")
        objective(self)


def has_default_lr(spec: Learner) -> bool:
    """A rate that was not given is one of these very objects."""
    return spec.lr is LR or spec.lr is LORA_LR


def with_lora(spec: Learner, lora: Lora) -> Learner:
    return structs.replace(spec, lora=lora, lr=LORA_LR if has_default_lr(spec) else spec.lr)


def objective(spec: Learner) -> tuple[Advantage, Loss]:
    """Returns the advantage and the loss. A plain function is wrapped, with the default needs."""
    advantage = spec.advantage if isinstance(spec.advantage, Advantage) else Advantage(spec.advantage)
    require(callable(advantage.function), f"an advantage must be a function, not {advantage.function!r}")
    return advantage, spec.loss if isinstance(spec.loss, Loss) else Loss(spec.loss)


def given_model(learner: Learner) -> str:
    """Returns the adapter's folder if it starts from one, and otherwise its model."""
    return learner.lora.folder if isinstance(learner.lora, StoredLora) else learner.model


def needs_reference(spec: Learner) -> bool:
    return "reference_logprobs" in objective(spec)[1].needs


def rewards_needed(spec: Learner) -> int:
    """How many valid rewards a group needs in order to train."""
    advantage, loss = objective(spec)
    return 0 if "rewards" not in loss.needs else 2 if advantage.needs_group else 1
