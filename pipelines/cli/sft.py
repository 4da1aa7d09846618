"""`asyncrl sft`: supervised training, with those of `train`'s flags that apply to it."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import structs

from asyncrl import losses
from asyncrl.actors import Buffer, Learner
from asyncrl.config.generator import IMAGE_SETTINGS
from asyncrl.envs import Conversations
from asyncrl.errors import require
from asyncrl.pipelines import Pipeline
from asyncrl.pipelines.flag_parser import Parser
from asyncrl.pipelines.flags import GYM, Flags, read_values
from asyncrl.utils.schema import COUNT, COUNT_OR_ZERO, Setting, declared

FLAGS = """model data data_config data_split encoding prompt_column completion_column system_prompt
prompt_template template_options shuffle max_tokens on_too_long steps epochs seed batch_size lr lr_schedule
warmup_steps max_grad_norm betas weight_decay lora_rank lora_alpha lora_targets lora_merge lora_experts kl
eval_data eval_split eval_every early_stopping best_metric learners shards token_budget dtype compile
activation_checkpointing offload_optimizer model_options fast_path address node_timeout max_restarts
restart_window stall_timeout freeze_timeout stop_timeout time_limit on_collapse out branch_from export_every
export_dtype keep_exports keep_best checkpoint_every keep_checkpoints transcripts wandb quiet
dry_run images image_options fetch_images train_vision""".split()


class SftFlags(Flags, frozen=True, kw_only=True):  # type: ignore[call-arg]
    # fmt: off
    data: Annotated[tuple[str, ...],
        Setting("task", "conversations, or prompts and completions; repeat to mix, as NAME@WEIGHT")] = ()
    completion_column: Annotated[str | None, Setting("data", "default: completion or the like")] = None
    max_tokens: Annotated[int | None, Setting("data", "of a row (default: what fits)", COUNT)] = None
    on_too_long: Annotated[Literal["skip", "error"], Setting("data", "what a longer row causes")] = "skip"
    batch_size: Annotated[int, Setting("training", "rows in a step", COUNT)] = 32
    lr: Annotated[float | None,
        Setting("training", "the learning rate (default: 2e-5; with LoRA, 2e-4)")] = None
    seed: Annotated[int, Setting("training", "of the order of rows", COUNT_OR_ZERO)] = 0
    eval_data: Annotated[tuple[str, ...], Setting("evaluation", "held-out rows, as --data; may repeat")] = ()
    best_metric: Annotated[str | None,
        Setting("evaluation", "EVALUATION:loss (default: the first one's)")] = None
    # fmt: on

    def _in_config(self) -> Sequence[str]:
        return FLAGS


def main(argv: Sequence[str]) -> None:
    about = "Train a model on conversations, with loss on the assistant's tokens. --no-X undoes --X."
    parser = Parser("asyncrl sft", "--model MODEL --data DATA [flags]", about)
    flags = SftFlags(**read_values(parser, argv, {name: declared(SftFlags)[name] for name in FLAGS}, FLAGS))
    from_gym = any(place.startswith(GYM) for place in (*flags.data, *flags.eval_data))
    advice = "save their questions and answers to a file first"
    require(not from_gym, f"reasoning-gym's tasks are for RL; {advice}")
    prompt, column = flags._prompt(flags.prompt_column), flags.completion_column
    options = {name: getattr(flags, name) for name in ("template_options", *IMAGE_SETTINGS)}
    env = Conversations(prompt=prompt, completion_column=column, **options)
    sources = [structs.replace(each, env=env) for each in flags.sources()]
    held_out = [structs.replace(each, env=env) for each in flags.evaluations()]
    taken: dict[str, Any] = {name: getattr(flags, name) for name in ("shuffle", "on_too_long", "transcripts")}
    loss = losses.with_kl(losses.cross_entropy(), flags.kl) if flags.kl else losses.cross_entropy()

    graph = Pipeline()
    buffer = Buffer(
        sources, flags.batch_size, evaluations=held_out, max_prompt_tokens=flags.max_tokens, **taken
    )
    learner = structs.replace(Learner(flags.model, **flags.settings(Learner)), loss=loss)
    graph.connect(graph.add(buffer), graph.add(learner))
    flags.run(graph)
