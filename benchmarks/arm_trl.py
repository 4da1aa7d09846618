"""TRL's synchronous GRPOTrainer, which also runs on a CPU."""

import tempfile
import time
from typing import Any

import torch
from workload import Workload, curve, reward, speed

# The fastest that were found. The other settings favour TRL: no KL, no extra forward pass.
ON_GPU = {"batch": 64, "vllm_gpu_memory_utilization": 0.6, "vllm_enable_sleep_mode": True}
ON_CPU = {"batch": 16, "bf16": True}


def run(work: Workload, steps: int, settings: dict[str, Any]) -> dict[str, Any]:
    began, gpu = time.monotonic(), torch.cuda.is_available()
    settings = {
        "dtype": "bfloat16",
        "gradient_checkpointing": False,
        **(ON_GPU if gpu else ON_CPU),
        **settings,
    }
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    lines: list[dict[str, Any]] = []
    marks: list[float] = []

    def score(completions: Any, completion_ids: Any, answer: Any, **_: Any) -> list[float]:
        pairs = zip(completions, answer, strict=True)
        rewards = [
            reward(messages[0]["content"], {"answer": gold, "varies": work.varies})
            for messages, gold in pairs
        ]
        tokens = sum(map(len, completion_ids))
        mean = sum(rewards) / len(rewards)
        lines.append({"completion_tokens": tokens, "length_mean": tokens / len(rewards), "reward_mean": mean})
        return rewards

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            marks.append(time.monotonic())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            marks.append(time.monotonic())
            lines[-1]["seconds"] = marks[-1] - marks[-2]
            print(lines[-1], flush=True)

    rows = [{"prompt": [{"role": "user", "content": row["question"]}], **row} for row in work.rows(1 + steps)]
    options = dict(settings)
    batch, dtype = options.pop("batch"), options.pop("dtype")
    if gpu:
        options |= {
            "use_vllm": True,
            "vllm_max_model_length": 1024,
            "vllm_importance_sampling_correction": False,
        }
    with tempfile.TemporaryDirectory() as out:
        config = GRPOConfig(
            out,
            use_cpu=not gpu,
            model_init_kwargs={"dtype": dtype},
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=work.groups_per_step * work.group_size // batch,
            num_generations=work.group_size,
            max_completion_length=work.max_new_tokens,
            learning_rate=work.lr,
            lr_scheduler_type="constant",
            max_steps=1 + steps,
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        GRPOTrainer(work.model, score, config, Dataset.from_list(rows), callbacks=[Clock()]).train()
    return speed(lines[1:]) | {"startup_seconds": marks[0] - began, "used": settings, "curve": curve(lines)}
