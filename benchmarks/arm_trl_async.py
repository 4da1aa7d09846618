"""TRL's AsyncGRPOTrainer, with its vLLM server on the same GPU."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import varlen
from datasets import Dataset
from transformers import TrainerCallback
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.trainer import async_grpo_trainer
from workload import BLOCK, QUESTION_TOKENS, Workload, reward, speed, tail_request, tail_reward

# All in TRL's favour: bf16 weights, nothing recomputed, only the sampled token's logprob, and a
# staleness bound so loose that long completions are trained on instead of dropped.
TRAINER = {
    "dtype": "bfloat16",
    "gradient_checkpointing": False,
    "score_centering": False,
    "max_staleness": 16,
}
# These divide an H100's memory between the trainer and the server.
BY_WORKLOAD: dict[str, dict[str, dict[str, Any]]] = {
    "tail": {
        "trainer": {"token_budget": 8192, "max_concurrent_rollouts": 512},
        "server": {"gpu-memory-utilization": 0.22, "max-num-seqs": 512, "api-server-count": 2},
    },
    "questions": {
        "trainer": {"token_budget": 20480, "max_concurrent_rollouts": 1024},
        "server": {"gpu-memory-utilization": 0.3, "max-num-seqs": 1024, "api-server-count": 4},
    },
}
MEAN_LENGTH = {"tail": 800, "questions": QUESTION_TOKENS}  # TRL sizes a step in tokens


class TailLoop(async_grpo_trainer.AsyncRolloutLoop):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._limit, self._begun = self.config.max_completion_length, Counter[int]()

    async def generate_one(self, prompt: Any, tools: Any, group_id: int = 0) -> Any:
        member = self._begun[group_id]
        self._begun[group_id] += 1
        # The next call reads the length before it first waits.
        tokens, self.config.max_completion_length = tail_request(
            int(prompt[0]["content"]), member, self._limit
        )
        turn = await self.generate_one_turn(tokens)
        said = [{"role": "assistant", "content": ""}]
        return async_grpo_trainer.Rollout(said, turn.output_ids, [turn], reward=tail_reward(turn.output_ids))


def score(completions: Any, answer: Any, varies: Any, **_: Any) -> list[float]:
    rows = zip(completions, answer, varies, strict=True)
    return [reward(said[0]["content"], {"answer": gold, "varies": varied}) for said, gold, varied in rows]


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []
        self.lines: list[dict[str, Any]] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.marks.append(time.monotonic())

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if tokens := logs.get("batch/trained_tokens_per_step"):
            self.marks.append(time.monotonic())
            line = {"completion_tokens": tokens, "length_mean": tokens / logs["batch/samples_per_step"]}
            line |= {"train_seconds": logs["perf/fwd_bwd_s"], "seconds": self.marks[-1] - self.marks[-2]}
            line |= {"lag_mean": logs["sample/staleness_mean"]}
            self.lines.append(line | {"dropped": logs.get("sample/dropped_stale_count", 0)})


def run(work: Workload, steps: int, settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` has the "trainer"'s config and the "server"'s flags."""
    is_tail, clock = work.kind == "tail", _Clock()
    used = {part: sizes | settings.get(part, {}) for part, sizes in BY_WORKLOAD[work.kind].items()}
    used["trainer"] = TRAINER | used["trainer"]
    async_grpo_trainer._flash_attn = lambda: varlen
    os.environ["NCCL_HOSTID"] = "trainer"  # or NCCL refuses two ranks on one GPU
    rows = [
        {"prompt": [{"role": "user", "content": str(row["seed"]) if is_tail else row["question"]}], **row}
        for row in work.rows(2 * (work.warm_up + steps + BLOCK))
    ]
    step_tokens = work.groups_per_step * (work.group_size * MEAN_LENGTH[work.kind] + 128)
    with tempfile.TemporaryDirectory() as out, _server(work, used["server"]) as url:
        config = AsyncGRPOConfig(
            out,
            vllm_server_base_url=url,
            gradient_accumulation_steps=max(1, round(step_tokens / used["trainer"]["token_budget"])),
            num_generations=work.group_size,
            max_completion_length=work.max_new_tokens,
            learning_rate=work.lr,
            max_steps=work.warm_up + steps,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **used["trainer"],
        )
        kind = type("Trainer", (AsyncGRPOTrainer,), {"loop_cls": TailLoop}) if is_tail else AsyncGRPOTrainer
        kind(
            work.model, None if is_tail else score, config, Dataset.from_list(rows), callbacks=[clock]
        ).train()
    measured = clock.lines[work.warm_up :]
    return speed(measured, BLOCK) | {
        "dropped_as_stale": sum(line["dropped"] for line in measured),
        "used": used,
    }


@contextmanager
def _server(work: Workload, flags: dict[str, Any]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = {
        "host": "127.0.0.1",
        "port": port,
        "max-model-len": work.longest_prompt + work.max_new_tokens,
        "logprobs-mode": "processed_logprobs",
        "weight-transfer-config": {"backend": "nccl"},
        "uvicorn-log-level": "warning",
    } | flags
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", work.model]
    for name, value in flags.items():
        command += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "NCCL_HOSTID": "server"}
    with subprocess.Popen(command, env=environment) as server:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()
