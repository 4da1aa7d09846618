"""The flags of `asyncrl train`, for it and for scripts of your own."""

import copy
import re
import tomllib
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from asyncrl import losses
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.advantages import centred, group_relative, leave_one_out
from asyncrl.config.automatic import AUTOMATIC
from asyncrl.config.evaluation import Evaluation
from asyncrl.config.generator import Limits
from asyncrl.config.job import Job
from asyncrl.config.learner import LORA_LR_FACTOR
from asyncrl.config.lora import Lora
from asyncrl.data import Source, load_rows
from asyncrl.data.files import is_data_set
from asyncrl.envs import Prompt, SingleTurn, gsm8k
from asyncrl.envs.arithmetic import word_problems
from asyncrl.errors import ConfigError, require, require_count, require_positive
from asyncrl.models.adapters import stored_lora
from asyncrl.models.folders import final_model, is_adapter
from asyncrl.monitoring.loggers import Logger
from asyncrl.monitoring.wandb import Wandb
from asyncrl.pipelines.cluster.placement import TURNS
from asyncrl.pipelines.cluster.split import with_parallel
from asyncrl.pipelines.config_file import format_config
from asyncrl.pipelines.flag_parser import Parser, flags_of, report_plainly
from asyncrl.pipelines.pipeline import Pipeline, Result
from asyncrl.rewards import Reward
from asyncrl.rewards.reward import CODE_REWARDS, SHIPPED
from asyncrl.scheduling.sampler_file import SamplerFile
from asyncrl.types import Row, Sampling
from asyncrl.utils.schema import COUNT, POSITIVE_OR_ZERO, Field, Setting, Settings, declared

GSM8K, WORD_PROBLEMS = "gsm8k", "word-problems"
GYM = "reasoning-gym:"
_DATA = f"a file, folder or hub name, {GSM8K}, {WORD_PROBLEMS} or {GYM}TASK"
_MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
_REWARD = "FILE.py:NAME, MODULE:NAME, gsm8k, math or code"

LossName = Literal["ppo", "decoupled_ppo", "truncated_is", "masked_is", "cispo", "gspo"]
AdvantageName = Literal["grpo", "dr_grpo", "leave_one_out"]
_ADVANTAGES = {"grpo": group_relative, "dr_grpo": centred, "leave_one_out": leave_one_out}
Names = tuple[str, ...]  # a flag that may be given several times

# Scripts pass other settings by name beside `more_for`, so what it returns by default must not change.
_MORE_ALWAYS = """filter_flat max_prompt_tokens mask_truncated truncation_penalty updates_per_batch lora dtype
offload_optimizer export_every take_turns loss advantage schedule activation_checkpointing""".split()
_MORE_NEVER = """replicas engine groups_per_step group_size sampling max_staleness on_stale ranks lr
checkpoint_every""".split()
_MORE_WARNS_OF = """stop top_p top_k transport max_restarts stall_timeout node_timeout quiet restart_window
freeze_timeout stop_timeout time_limit on_collapse early_stopping best_metric best_mode branch_from""".split()


_Declared: Any = flags_of(Job, Buffer, Sampling, Learner, Lora, Generator, Limits, Broadcaster, Evaluation)


class Flags(_Declared, frozen=True, kw_only=True):  # type: ignore[misc,call-arg]
    """The settings of a run and its nodes, and these flags, which name data and code."""

    # fmt: off
    model: Annotated[str,
        Setting("task", "a hub name, or a folder: a model's, an adapter's or a run's")] = _MODEL
    data: Annotated[Names, Setting("task", f"{_DATA}; repeat to mix, as NAME@WEIGHT")] = (GSM8K,)
    reward: Annotated[Names,
        Setting("task", f"{_REWARD}; repeat to sum, as NAME@WEIGHT")] = (GSM8K,)
    reward_timeout: Annotated[float | None, Setting("task", "in seconds (default: 30, unless async)")] = None
    reward_on_timeout: Annotated[float | None,
        Setting("task", "the score if a reward times out (default: drop the episode)")] = None

    data_config: Annotated[str | None, Setting("data", "of a hub data set")] = None
    data_split: Annotated[str | None, Setting("data", "of a hub data set or folder (default: train)")] = None
    encoding: Annotated[str | None, Setting("data", "of text files (default: UTF-8)")] = None
    prompt_column: Annotated[str | None, Setting("data", "default: prompt, question or the like")] = None
    answer_column: Annotated[str | None, Setting("data", "default: answer or the like")] = None
    system_prompt: Annotated[str | None, Setting("data", "for rows that have none")] = None
    prompt_template: Annotated[str | None, Setting("data", "text with {prompt} or {COLUMN} in it")] = None
    continue_final_message: Annotated[bool,
        Setting("data", "the model goes on from an assistant's message that ends a prompt")] = False

    lora_rank: Annotated[int, Setting("LoRA", "train an adapter of this rank; 0 trains the whole model")] = 0
    lora_targets: Annotated[str | None, Setting("LoRA", "as q_proj,v_proj (default: all but experts)")] = None

    loss: Annotated[LossName, Setting("algorithm", "the objective; see docs/algorithms.md")] = "ppo"
    advantage: Annotated[AdvantageName, Setting("algorithm", "how a group's rewards are compared")] = "grpo"
    reduction: Annotated[Literal["token_mean", "sequence_mean", "constant"] | None,
        Setting("algorithm", "constant divides by --max-new-tokens (default: the loss's own)")] = None
    kl: Annotated[float, Setting("algorithm", "weight of the KL to the starting model", POSITIVE_OR_ZERO)] = 0

    eval_data: Annotated[Names, Setting("evaluation", f"held-out rows to score: {_DATA}; may repeat")] = ()
    eval_split: Annotated[str | None, Setting("evaluation", "as --data-split (default: test)")] = None

    tensor_parallel: Annotated[int,
        Setting("running", "GPUs for each vLLM engine (default: what the model needs)", COUNT)] = AUTOMATIC
    activation_checkpointing: Annotated[bool | Literal["never"] | None,
        Setting("running", "recompute activations even if they fit")] = False
    take_turns: Annotated[Literal["auto", "always", "never"],
        Setting("running", "engine and learner, on one GPU; auto is if they do not fit together")] = "auto"
    address: Annotated[str | None, Setting("running", "of a Ray cluster (default: start one)")] = None

    out: Annotated[str | None, Setting("output", "the folder to start or resume (default: in runs/)")] = None
    branch_from: Annotated[str | None,
        Setting("output", "RUN/checkpoints/step-N: start --out from that state of another run")] = None
    wandb: Annotated[str | None, Setting("output", "also log to this Weights & Biases project")] = None
    quiet: Annotated[bool, Setting("output", "print only warnings")] = False
    dry_run: Annotated[bool, Setting("output", "check and print the settings, and start nothing")] = False
    # fmt: on

    def __hash__(self) -> int:
        return hash((self.model, self.data))  # the default would fail on the options, which are dicts

    def env(self) -> SingleTurn:
        """From --reward, and the flags for columns and prompts."""
        weighted = map(_weighted, self.reward)
        rewards = [self._reward(name, weight=1 if w is None else w) for name, w in weighted]
        return SingleTurn(rewards, prompt=self._prompt(self.prompt_column), answer_column=self.answer_column)

    def sources(self) -> list[Source]:
        """Loads --data. A reasoning-gym task comes with an environment of its own."""
        require(self.data, "name what to train on with --data")
        places, weights = zip(*map(_weighted, self.data), strict=True)
        unused = self.reward != (GSM8K,) and all(each.startswith(GYM) for each in (*places, *self.eval_data))
        require(not unused, "--reward would score nothing: reasoning-gym's tasks have their own scoring")
        rows = (self._load(place, self.data_split, "train") for place in places)
        return list(map(Source, rows, _names(places, "train"), weights, self._own_envs(places)))

    def evaluations(self) -> list[Evaluation]:
        """Loads --eval-data."""
        require(self.eval_data or not self.eval_every, "--eval-every needs --eval-data")
        names = _names(self.eval_data, "eval", prefix="eval-")
        rows = (self._load(place, self.eval_split, "test") for place in self.eval_data)
        given = zip(rows, names, self._own_envs(self.eval_data), strict=True)
        return [Evaluation(each, name, env=env, **self.settings(Evaluation)) for each, name, env in given]

    def loggers(self) -> list[Logger]:
        """From --wandb."""
        return [] if self.wandb is None else [Wandb(self.wandb)]

    def settings(self, kind: type[Settings]) -> dict[str, Any]:
        """A node's keyword arguments: all but its model, environment, rows and evaluations."""
        given = {name: getattr(self, field.setting.flag or name) for name, field in declared(kind).items()}
        if issubclass(kind, Generator):
            require_count(1, tensor_parallel=self.tensor_parallel)
            options = with_parallel(self.engine_options, self.tensor_parallel)
            given |= {"limits": Limits(**self.settings(Limits)), "options": options}
        elif issubclass(kind, Buffer):
            given["sampling"] = Sampling(**self.settings(Sampling))
            if isinstance(self.curriculum, str) and ":" in self.curriculum:
                given["curriculum"] = SamplerFile(self.curriculum)
        elif issubclass(kind, Learner):
            given |= {"lora": self._lora(), "loss": self._loss(), "advantage": _ADVANTAGES[self.advantage]}
            given |= {"take_turns": TURNS[self.take_turns], "activation_checkpointing": self._checkpointing()}
        return given

    def more_for(self, node: type[Generator | Buffer | Learner]) -> dict[str, Any]:
        """The rarer of a node's `settings`, for a script that passes the common ones itself."""
        unused = [name for name in _MORE_WARNS_OF if getattr(self, name) != getattr(Flags(), name)]
        if unused and node is Buffer:  # once
            warnings.warn(f"more_for does not pass on {unused}; use settings() and run()", stacklevel=2)
        given, usual = self.settings(node), Flags().settings(node)
        changed = [name for name in given if given[name] != usual[name] and name not in _MORE_NEVER]
        always = ["options"] if node is Generator else _MORE_ALWAYS
        return {name: value for name, value in given.items() if name in always + changed}

    def run(self, pipeline: Pipeline) -> Result:
        """Runs the pipeline with these flags, and writes them to config.toml in its folder."""
        pipeline = copy.copy(pipeline)
        pipeline._config = self._config()
        output = {name: getattr(self, name) for name in ("out", "address", "dry_run", "quiet", "branch_from")}
        return pipeline.run(**self.settings(Job), **output, loggers=self.loggers())

    def _config(self) -> str:
        """With absolute paths, so that it repeats the run from any directory."""
        values = {name: getattr(self, name) for name in self._in_config() if name not in ("out", "dry_run")}
        values |= {"activation_checkpointing": self._checkpointing(), "eval_every": self.eval_every or None}
        values |= {"model": _absolute(self.model), "reward": list(map(_absolute, self.reward))}
        if ".py:" in str(self.curriculum):
            values["curriculum"] = _absolute(self.curriculum)
        values["branch_from"] = self.branch_from and str(Path(self.branch_from).expanduser().absolute())
        for name in ("data", "eval_data"):
            places = [_weighted(each)[0] for each in values[name]]
            if _names([*map(_absolute, places)], "") == _names(places, ""):  # a source's name seeds its order
                values[name] = list(map(_absolute, values[name]))
        kept = {name: values[name] for name in self._in_config() if name in values}
        kind: type[Settings] = type(self)
        return format_config(kept, declared(kind))

    def _in_config(self) -> Sequence[str]:
        return list(declared(Flags))

    def _reward(self, function: Any, **more: Any) -> Reward:
        return Reward(function, timeout=self.reward_timeout, on_timeout=self.reward_on_timeout, **more)

    def _prompt(self, column: str | None) -> Prompt:
        return Prompt(
            column=column,
            system=_unescaped(self.system_prompt),
            template=_unescaped(self.prompt_template),
            continue_final_message=self.continue_final_message,
        )

    def _own_envs(self, places: Sequence[str]) -> list[SingleTurn | None]:
        """None stands for the generator's. The gym's tasks share one, and so its worker processes."""
        gym = None
        if any(place.startswith(GYM) for place in places):
            from asyncrl.envs.reasoning_gym import reward

            score = self._reward(reward, name="reasoning-gym", trial=False)
            gym = SingleTurn(score, prompt=self._prompt(None))
        return [gym if place.startswith(GYM) else None for place in places]

    def _checkpointing(self) -> bool | None:
        asked = self.activation_checkpointing
        return False if asked == "never" else bool(asked) or None

    def _lora(self) -> Lora | None:
        if not (rank := self.lora_rank):
            if self.lora_targets is None and Lora(**self.settings(Lora)) == Lora():
                return None
            require(is_adapter(self.model), "the flags for LoRA need --lora-rank")
            rank = stored_lora(final_model(self.model)).rank
        targets = tuple(map(str.strip, self.lora_targets.split(","))) if self.lora_targets else None
        return Lora(rank, targets=targets, **self.settings(Lora))

    def _loss(self) -> losses.Loss:
        loss: losses.Loss = getattr(losses, self.loss)()
        if self.reduction:
            reduction = self.max_new_tokens if self.reduction == "constant" else self.reduction
            loss = losses.with_reduction(loss, reduction)
        require_positive(or_zero=True, kl=self.kl)
        return losses.with_kl(loss, self.kl) if self.kl else loss

    def _load(self, name: str, split: str | None, usual: Literal["train", "test"]) -> Sequence[Row]:
        if name == GSM8K:
            return gsm8k.load(split or usual)
        if name == WORD_PROBLEMS:
            return word_problems(1000) if usual == "train" else word_problems(100, seed=1)
        if name.startswith(GYM):
            from asyncrl.envs.reasoning_gym import load

            task, options = _gym_task(name)
            return load(task, usual, **options)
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


class _Preset(Settings, frozen=True):
    preset: Annotated[Literal["laptop"] | None, Setting("task", "a small model and task, for a CPU")] = None


def parse_flags(argv: Sequence[str] | None = None, *, prog: str | None = None) -> Flags:
    """Reads the command line. From here on, a ConfigError or RunError is printed without a traceback."""
    report_plainly()
    about = "Train a model on prompts and a reward, sampling and learning at once. --no-X undoes --X."
    return read_flags(Parser(prog, "[flags]", about), argv)


def read_flags(parser: Parser, argv: Sequence[str] | None, only: Sequence[str] | None = None) -> Flags:
    return Flags(**read_values(parser, argv, declared(Flags), only))


def read_values(
    parser: Parser, argv: Sequence[str] | None, fields: Mapping[str, Field], only: Sequence[str] | None = None
) -> dict[str, Any]:
    """Returns the `fields` that the preset, the config file and the flags give."""
    given = parser.parse(argv, {**declared(_Preset), **fields}, only)
    preset = dict(PRESETS.get(given.pop("preset", ""), {}))
    if "epochs" in given:  # giving only one limit lifts the other
        preset.pop("steps", None)
    if "lr" in preset and (given.get("lora_rank") or is_adapter((preset | given)["model"])):
        preset["lr"] *= LORA_LR_FACTOR
    if given.get("activation_checkpointing") is False:  # this flag's default, False, means "if needed"
        given["activation_checkpointing"] = "never"
    return preset | given


def _absolute(text: str) -> str:
    """For a model, data or a reward, if it is a path."""
    name = _weighted(text)[0]
    is_path = ".py:" in name or (name not in (WORD_PROBLEMS, *SHIPPED, *CODE_REWARDS) and Path(name).exists())
    return str(Path(text).expanduser().absolute()) if is_path else text


def _gym_task(place: str) -> tuple[str, dict[str, Any]]:
    """Reads reasoning-gym:TASK,OPTION=VALUE,..., whose values are written as in TOML."""
    task, _, options = place.removeprefix(GYM).partition(",")
    try:
        return task, tomllib.loads(f"options = {{{options}}}")["options"]
    except tomllib.TOMLDecodeError:
        raise ConfigError(f'cannot read the options in {place}; write them as size=500,name="text"') from None


def _unescaped(text: str | None) -> str | None:
    """Turns a backslash and an n into a line break, unless they start a LaTeX command."""
    return text and re.sub(r"\\n(?![a-z])", "\n", text)


def _weighted(text: str) -> tuple[str, float | None]:
    found = re.fullmatch(r"(.+)@(-?\d*\.?\d+(?:e-?\d+)?)", text)
    return (found[1], float(found[2])) if found and not Path(text).exists() else (text, None)


def _names(places: Sequence[str], alone: str, prefix: str = "") -> list[str]:
    """Sources are named after their files, or after their whole paths if the file names are equal."""
    if len(places) == 1:
        return [alone]
    stems = [_gym_task(p)[0] if p.startswith(GYM) else Path(p).name.partition(".")[0] for p in places]
    return [prefix + (stem if stems.count(stem) == 1 else places[n]) for n, stem in enumerate(stems)]
