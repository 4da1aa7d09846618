"""verl, with its trainer and vLLM colocated. It runs as its own program, and this reads its log."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
from workload import BLOCK, Workload, curve, speed

HERE = Path(__file__).resolve().parent
# No KL and no second forward pass for old logprobs: verl then computes what asyncrl does.
TUNED = {
    "trainer.v1.trainer_mode": "colocate_async",
    "algorithm.adv_estimator": "grpo",
    "algorithm.use_kl_in_reward": False,
    "algorithm.rollout_correction.bypass_mode": True,
    "data.dataloader_num_workers": 0,
    "reward.num_workers": 4,
    "transfer_queue.backend.SimpleStorage.num_data_storage_units": 2,
    "actor_rollout_ref.model.use_remove_padding": True,
    "actor_rollout_ref.model.enable_gradient_checkpointing": False,
    "actor_rollout_ref.model.use_liger": True,
    "actor_rollout_ref.model.use_fused_kernels": True,
    "actor_rollout_ref.model.fused_kernel_options.impl_backend": "triton",
    "actor_rollout_ref.actor.strategy": "fsdp2",
    "actor_rollout_ref.actor.use_kl_loss": False,
    "actor_rollout_ref.actor.use_dynamic_bsz": True,
    "actor_rollout_ref.actor.ppo_max_token_len_per_gpu": 16384,
    "actor_rollout_ref.actor.fsdp_config.reshard_after_forward": False,
    "actor_rollout_ref.rollout.gpu_memory_utilization": 0.5,
    "actor_rollout_ref.rollout.max_num_seqs": 1024,
    "actor_rollout_ref.rollout.max_num_batched_tokens": 16384,
    "actor_rollout_ref.rollout.engine_kwargs.vllm.stream_interval": 64,
    "actor_rollout_ref.rollout.agent.num_workers": 4,
}
# The smaller model has room for larger micro-batches, and its steps have four times the requests.
FOR_QUESTIONS = {
    "actor_rollout_ref.actor.ppo_max_token_len_per_gpu": 32768,
    "actor_rollout_ref.rollout.agent.num_workers": 8,
    # The Triton head needs a hidden size that is a multiple of 128.
    "actor_rollout_ref.model.fused_kernel_options.impl_backend": "torch",
}
_METRICS = {
    "length_mean": "response_length/mean",
    "seconds": "timing_s/step",
    "train_seconds": "timing_s/update_actor",
    "reward_mean": "critic/score/mean",
}


def run(work: Workload, steps: int, settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` are Hydra overrides."""
    used, lines = TUNED | (FOR_QUESTIONS if work.kind == "questions" else {}) | settings, []
    is_synchronous = used["trainer.v1.trainer_mode"] == "sync"
    first = 1 if is_synchronous else BLOCK
    paths = [os.environ.get("VERL_PYTHONPATH"), str(HERE), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with tempfile.TemporaryDirectory() as folder:
        command, began = command_for(work, first + steps, used, Path(folder)), time.monotonic()
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as verl:
            for text in verl.stdout or ():
                print(text, end="", flush=True)
                if "timing_s/step" in text:
                    lines.append(_read_step(text, work) | {"at": time.monotonic() - began})
    if len(lines) < first + steps:
        raise RuntimeError(
            f"verl logged {len(lines)} of {first + steps} steps, and ended with {verl.returncode}"
        )
    return speed(lines[first:], 1 if is_synchronous else BLOCK) | {
        "startup_seconds": lines[0]["at"] - lines[0]["seconds"],
        "used": used,
        "curve": curve(lines),
    }


def command_for(work: Workload, steps: int, settings: dict[str, Any], folder: Path) -> list[str]:
    rows = [
        {
            "data_source": work.kind,
            "prompt": [{"role": "user", "content": row.get("question", "")}],
            "reward_model": {"style": "rule", "ground_truth": ""},
            "extra_info": {"index": number, **row},
        }
        for number, row in enumerate(work.rows(2 * steps + BLOCK))
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := folder / "rows.parquet")
    (loops := folder / "loops.yaml").write_text(
        json.dumps([{"name": "tail", "_target_": "verl_plugin.TailLoop"}])
    )
    model = {
        "model.path": work.model,
        "model.external_lib": "verl_plugin",
        "model.override_config.attn_implementation": "torch_varlen",
        "actor.optim.lr": work.lr,
        "actor.ppo_mini_batch_size": work.groups_per_step,
        "rollout.name": "vllm",
        "rollout.n": work.group_size,
        "rollout.tensor_model_parallel_size": 1,
        "rollout.max_model_len": work.longest_prompt + work.max_new_tokens,
        "rollout.agent.agent_loop_config_path": loops,
        "rollout.agent.default_agent_loop": "tail" if work.kind == "tail" else "single_turn_agent",
    }
    overrides = {f"actor_rollout_ref.{name}": value for name, value in model.items()} | {
        "data.train_files": data,
        "data.val_files": data,
        "data.shuffle": False,
        "data.train_batch_size": work.groups_per_step,
        "data.max_prompt_length": work.longest_prompt,
        "data.max_response_length": work.max_new_tokens,
        "reward.custom_reward_function.path": HERE / "verl_plugin.py",
        "reward.custom_reward_function.name": "compute_score",
        "trainer.n_gpus_per_node": 1,
        "trainer.nnodes": 1,
        "trainer.logger": "[console]",
        "trainer.val_before_train": False,
        "trainer.save_freq": -1,
        "trainer.test_freq": -1,
        "trainer.total_training_steps": steps,
        "ray_kwargs.ray_init.num_cpus": 32,  # its actors reserve more than they use
        "ray_kwargs.ray_init.include_dashboard": False,
    }
    flags = [f"++{name}={value}" for name, value in (overrides | settings).items()]
    return [sys.executable, "-m", "verl.trainer.main_ppo", f"hydra.run.dir={folder}", *flags]


def _read_step(text: str, work: Workload) -> dict[str, float]:
    logged = dict(re.findall(r"([\w/]+):(?:np\.float\d+\()?(-?[\d.]+(?:e-?\d+)?)", text))
    line = {name: float(logged[key]) for name, key in _METRICS.items()}
    return line | {"completion_tokens": line["length_mean"] * work.groups_per_step * work.group_size}
