"""The flags of `asyncrl train`, for it and for scripts of your own."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Struct

from asyncrl import losses
from asyncrl.actors import Buffer, Generator, Learner
from asyncrl.advantages import centred, group_relative, leave_one_out
from asyncrl.config.evaluation import Evaluation
from asyncrl.config.learner import LORA_LR_FACTOR
from asyncrl.config.lora import Lora
from asyncrl.data import Source, load_rows
from asyncrl.data.files import is_data_set
from asyncrl.envs import Prompt, SingleTurn, arithmetic, gsm8k
from asyncrl.errors import require, require_positive
from asyncrl.monitoring.loggers import Logger
from asyncrl.monitoring.wandb import Wandb
from asyncrl.pipelines.cluster.placement import TURNS
from asyncrl.pipelines.flag_parser import Parser, report_plainly
from asyncrl.rewards import Reward
from asyncrl.types import OnStale, Row

GSM8K, WORD_PROBLEMS = "gsm8k", "word-problems"

LossName = Literal["ppo", "decoupled_ppo", "truncated_is", "masked_is", "cispo", "gspo"]
_ADVANTAGES = {"grpo": group_relative, "dr_grpo": centred, "leave_one_out": leave_one_out}
Names = tuple[str, ...]  # a flag that may be given several times


class Flags(Struct, frozen=True, kw_only=True):
    """Each is annotated with its section of --help, and its help."""

    # fmt: off
    model: Annotated[str, "task", "a hub name or a folder"] = "Qwen/Qwen2.5-0.5B-Instruct"
    data: Annotated[Names, "task",
        f"a file, folder or hub name, {GSM8K} or {WORD_PROBLEMS}; repeat to mix, as NAME@WEIGHT"] = (GSM8K,)
    reward: Annotated[Names, "task",
        "FILE.py:NAME, gsm8k (a number) or math; repeat it to add rewards up, as NAME@WEIGHT"] = (GSM8K,)
    reward_timeout: Annotated[float | None, "task", "seconds for a call (default: 30, unless async)"] = None

    data_config: Annotated[str | None, "data", "of a hub data set"] = None
    data_split: Annotated[str | None, "data", "of a hub data set or a folder (default: train)"] = None
    encoding: Annotated[str | None, "data", "of text files (default: UTF-8)"] = None
    prompt_column: Annotated[str | None, "data", "default: prompt, question or another usual name"] = None
    answer_column: Annotated[str | None, "data", "default: answer, or another usual name"] = None
    system_prompt: Annotated[str | None, "data", "for rows that bring none"] = None
    prompt_template: Annotated[str | None, "data", "text in which {prompt} or {COLUMN} is filled in"] = None
    max_prompt_tokens: Annotated[int | None, "data", "leave longer prompts out (default: what fits)"] = None

    steps: Annotated[int | None, "training", "end after this many steps"] = None
    epochs: Annotated[int | None, "training", "or this many epochs (default: 1, without --steps)"] = None
    groups_per_step: Annotated[int, "training", "prompts in a batch"] = 64
    group_size: Annotated[int, "training", "samples of each prompt"] = 8
    lr: Annotated[float | None, "training", "the learning rate (default: 3e-6; with LoRA, 3e-5)"] = None
    lr_schedule: Annotated[Literal["constant", "linear", "cosine"], "training", "after warm-up"] = "constant"

    max_new_tokens: Annotated[int, "sampling", "the longest completion"] = 512
    temperature: Annotated[float, "sampling", "higher gives more varied samples"] = 1.0
    seed: Annotated[int, "sampling", "fixes the samples and the order of rows (default: 0)"] = 0

    lora_rank: Annotated[int, "LoRA", "train an adapter of this rank, and not the whole model"] = 0
    lora_alpha: Annotated[float, "LoRA", "the adapter is scaled by alpha / rank"] = 32
    lora_targets: Annotated[str | None, "LoRA", "as q_proj,v_proj (default: all linear layers)"] = None
    lora_merge: Annotated[bool, "LoRA", "export the merged model, and not the adapter"] = False

    loss: Annotated[LossName, "algorithm", "the objective; see docs/algorithms.md"] = "ppo"
    advantage: Annotated[Literal["grpo", "dr_grpo", "leave_one_out"], "algorithm",
        "how a group's rewards are compared"] = "grpo"
    reduction: Annotated[Literal["token_mean", "sequence_mean", "constant"] | None, "algorithm",
        "constant divides by --max-new-tokens (default: the loss's own)"] = None
    kl: Annotated[float, "algorithm", "the weight of a KL penalty to the starting model"] = 0
    updates_per_batch: Annotated[int, "algorithm", "optimizer updates, each on its share of the groups"] = 1
    filter_flat: Annotated[bool, "algorithm", "replace the groups whose rewards are all equal"] = False
    mask_truncated: Annotated[bool, "algorithm", "do not train on completions that hit the limit"] = False
    truncation_penalty: Annotated[float, "algorithm", "taken off the reward of those completions"] = 0.0

    max_staleness: Annotated[int, "staleness", "how many versions a sample may lag; 0 is synchronous"] = 4
    on_stale: Annotated[OnStale, "staleness", "wait for a slow group, or drop it"] = "wait"

    eval_data: Annotated[Names, "evaluation",
        f"held-out rows to score: a file, folder or hub name, {GSM8K} or {WORD_PROBLEMS}; may repeat"] = ()
    eval_split: Annotated[str | None, "evaluation", "of a hub data set or a folder (default: test)"] = None
    eval_every: Annotated[int | None, "evaluation",
        "score every N steps, and not only before and after training"] = None
    eval_samples: Annotated[int, "evaluation", "of each row, for pass@k; a single one is greedy"] = 1

    engine: Annotated[Literal["auto", "vllm", "transformers"], "running", "auto is vllm on a GPU"] = "auto"
    generators: Annotated[int | None, "running", "engines (default: as many as suit the hardware)"] = None
    learners: Annotated[int, "running", "FSDP ranks"] = 1
    dtype: Annotated[Literal["auto", "bfloat16", "float32"], "running", "to compute in"] = "auto"
    tensor_parallel: Annotated[int, "running", "GPUs for each vLLM engine"] = 1
    activation_checkpointing: Annotated[bool, "running", "recompute activations even if they fit"] = False
    offload_optimizer: Annotated[bool, "running", "keep Adam's moments on the host"] = False
    take_turns: Annotated[Literal["auto", "always", "never"], "running",
        "engine and learner, on one GPU; auto is if they do not fit together"] = "auto"
    address: Annotated[str | None, "running", "of a Ray cluster (default: start a private one)"] = None

    out: Annotated[str | None, "output", "the folder to start or resume in (default: in runs/)"] = None
    checkpoint_every: Annotated[int, "output", "steps between checkpoints; 0 keeps none"] = 25
    export_every: Annotated[int | None, "output", "also write the model to exports/ every N steps"] = None
    wandb: Annotated[str | None, "output", "also log to this Weights & Biases project"] = None
    dry_run: Annotated[bool, "output", "check everything, print the settings, and start nothing"] = False
    # fmt: on

    def env(self) -> SingleTurn:
        """From --reward, and the flags for columns and prompts."""
        weighted = map(_weighted, self.reward)
        rewards = [
            Reward(name, weight=1 if w is None else w, timeout=self.reward_timeout) for name, w in weighted
        ]
        prompt = Prompt(
            column=self.prompt_column,
            system=_unescaped(self.system_prompt),
            template=_unescaped(self.prompt_template),
        )
        return SingleTurn(rewards, prompt=prompt, answer_column=self.answer_column)

    def sources(self) -> list[Source]:
        """What --data names."""
        places, weights = zip(*map(_weighted, self.data), strict=True)
        rows = (self._load(place, self.data_split, "train") for place in places)
        return list(map(Source, rows, _names(places, "train"), weights))

    def evaluations(self) -> list[Evaluation]:
        """What --eval-data names."""
        require(self.eval_data or not self.eval_every, "--eval-every needs --eval-data")
        names = _names(self.eval_data, "eval", prefix="eval-")
        return [
            Evaluation(
                self._load(place, self.eval_split, "test"), name, None, self.eval_samples, self.eval_every
            )
            for place, name in zip(self.eval_data, names, strict=True)
        ]

    def loggers(self) -> list[Logger]:
        """What --wandb asks for."""
        return [] if self.wandb is None else [Wandb(self.wandb)]

    def more_for(self, node: type[Generator | Buffer | Learner]) -> dict[str, Any]:
        """The settings of this node that the rarer flags give."""
        if node is Generator:
            return {
                "options": {"tensor_parallel_size": self.tensor_parallel} if self.tensor_parallel != 1 else {}
            }
        if node is Buffer:
            return {"filter_flat": self.filter_flat, "max_prompt_tokens": self.max_prompt_tokens}
        same = (
            "mask_truncated",
            "truncation_penalty",
            "updates_per_batch",
            "offload_optimizer",
            "export_every",
        )
        return {name: getattr(self, name) for name in same} | {
            "lora": self._lora(),
            "dtype": self.dtype,
            "take_turns": TURNS[self.take_turns],
            "loss": self._loss(),
            "advantage": _ADVANTAGES[self.advantage],
            "schedule": self.lr_schedule,
            "activation_checkpointing": self.activation_checkpointing or None,
        }

    def _lora(self) -> Lora | None:
        if not self.lora_rank:
            untouched = (self.lora_alpha, self.lora_targets, self.lora_merge) == (32, None, False)
            require(untouched, "the flags for LoRA need --lora-rank")
            return None
        targets = tuple(map(str.strip, self.lora_targets.split(","))) if self.lora_targets else None
        return Lora(self.lora_rank, self.lora_alpha, targets, self.lora_merge)

    def _loss(self) -> losses.Loss:
        loss: losses.Loss = getattr(losses, self.loss)()
        if self.reduction:
            loss = losses.with_reduction(
                loss, self.max_new_tokens if self.reduction == "constant" else self.reduction
            )
        require_positive(or_zero=True, kl=self.kl)
        return losses.with_kl(loss, self.kl) if self.kl else loss

    def _load(self, name: str, split: str | None, usual: Literal["train", "test"]) -> Sequence[Row]:
        if name == GSM8K:
            return gsm8k.load(split or usual)
        if name == WORD_PROBLEMS:
            return (
                arithmetic.word_problems(1000) if usual == "train" else arithmetic.word_problems(100, seed=1)
            )
        if not is_data_set(Path(name).expanduser()):
            return load_rows(name, encoding=self.encoding)
        if usual == "test" and not Path(name, "state.json").expanduser().exists():  # which has no splits
            split = split or usual
        return load_rows(name, config=self.data_config, split=split)


PRESETS: dict[str, dict[str, Any]] = {
    "laptop": {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data": (WORD_PROBLEMS,),
        "steps": 32,
        "groups_per_step": 6,
        "max_new_tokens": 16,
        "lr": 2e-5,
        "checkpoint_every": 50,  # so only at the end: each is 1.6 GB
    }
}


def parse_flags(argv: Sequence[str] | None = None, *, prog: str | None = None) -> Flags:
    """Read the command line. From here on, a ConfigError or RunError is printed without a traceback."""
    report_plainly()
    parser = Parser(prog, "[flags]", "Train a model on prompts and a reward, sampling and learning at once.")
    parser.add_argument(
        "--preset", choices=PRESETS, help="laptop: a small model and task, for a few minutes on a CPU"
    )
    parser.add_fields(Flags)
    return resolve(vars(parser.parse_args(argv)))


def resolve(given: dict[str, Any]) -> Flags:
    preset = dict(PRESETS.get(given.pop("preset", ""), {}))
    if "epochs" in given:  # giving only one limit lifts the other
        preset.pop("steps", None)
    if given.get("lora_rank") and "lr" in preset:
        preset["lr"] *= LORA_LR_FACTOR
    preset |= {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
    return Flags(**preset)


def _unescaped(text: str | None) -> str | None:
    """A shell passes a line break on as two characters. LaTeX has words that start with them too."""
    return text and re.sub(r"\\n(?![a-z])", "\n", text)


def _weighted(text: str) -> tuple[str, float | None]:
    found = re.fullmatch(r"(.+)@(-?\d*\.?\d+(?:e-?\d+)?)", text)
    return (found[1], float(found[2])) if found and not Path(text).exists() else (text, None)


def _names(places: Sequence[str], alone: str, prefix: str = "") -> list[str]:
    """After their files, or after their whole paths if those are alike."""
    if len(places) == 1:
        return [alone]
    stems = [Path(place).name.partition(".")[0] for place in places]
    return [
        prefix + (stem if stems.count(stem) == 1 else place)
        for stem, place in zip(stems, places, strict=True)
    ]
