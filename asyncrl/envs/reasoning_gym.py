"""reasoning-gym's generated tasks: their rows, and a reward that calls each task's own scorer."""

import os
import pickle
import re
import subprocess
import sys
from dataclasses import fields
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, Literal

from asyncrl.envs.answers import cut_off_in_reasoning
from asyncrl.envs.extras import needs_extra
from asyncrl.errors import ConfigError, require, require_choice, require_count
from asyncrl.models.reasoning import after_reasoning
from asyncrl.types import Row, Trajectory

with needs_extra("reasoning-gym"):  # here, so that a reward's timeout does not count this import
    from reasoning_gym.factory import DATASETS, create_dataset

__all__ = ["load", "reward"]

_SIZES = {"train": 1000, "test": 100}
_EVALUATE_ANSWERS = """binary_matrix countdown intermediate_integration n_queens polynomial_multiplication
puzzle24 simple_integration spiral_matrix string_insertion""".split()  # their scorers do, with `eval`
_INSTRUCTION = "Give your final answer between <answer> and </answer>."
_ANSWER = re.compile(r"(?s).*<answer>(.*?)</answer>")


def load(
    name: str,
    split: Literal["train", "test"] = "train",
    /,
    *,
    size: int | None = None,
    seed: int = 0,
    unsandboxed: bool = False,
    **options: Any,
) -> list[dict[str, Any]]:
    """Up to `size` rows of a task, which has `options` of its own. No question is in both splits."""
    require_choice(_SIZES, split=split)
    require_count(1, size=size)
    require_count(0, seed=seed)
    [nearest] = get_close_matches(name, DATASETS, 1, cutoff=0)
    require(name in DATASETS, f"reasoning-gym has no task {name!r}; the nearest is {nearest}")
    risk = f"reasoning-gym's {name} runs the model's answer as Python, outside any sandbox"
    allowed = unsandboxed is True or name not in _EVALUATE_ANSWERS
    require(allowed, f"{risk}; to allow it, add unsandboxed=true")
    known = [field.name for field in fields(DATASETS[name][1])]
    for option in options:
        fault = f"reasoning-gym's {name} has no option {option!r}"
        require(option in known, f"{fault}; it has {', '.join(known)}")
    entries = _generate(name, split == "test", size or _SIZES[split], seed, options)
    require(entries, f"reasoning-gym's {name} has too few distinct questions for a {split} split")
    task = {"task": name, "options": options}
    return [{"prompt": f"{each['question'].rstrip()}\n\n{_INSTRUCTION}", **each, **task} for each in entries]


def reward(completion: str, row: Row, trajectory: Trajectory | None = None) -> float:
    """The task's score, from 0 to 1, for the last answer in tags, or else for all that follows reasoning."""
    text = "" if cut_off_in_reasoning(trajectory) else after_reasoning(completion)
    answer = (tagged[1] if (tagged := _ANSWER.match(text)) else text).strip()
    task = _task(row["task"], pickle.dumps(row["options"]))
    try:
        return float(task.score_answer(answer, row)) if answer else 0.0
    except (Exception, SystemExit):  # some scorers raise on an answer that they cannot parse
        return 0.0


@cache
def _task(name: str, pickled_options: bytes) -> Any:
    return create_dataset(name, size=1, seed=0, **pickle.loads(pickled_options))


def _generate(name: str, *request: Any) -> Any:
    command = [sys.executable, "-P", str(Path(__file__).with_name("reasoning_gym_rows.py"))]
    env = os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    done = subprocess.run(command, input=pickle.dumps((name, *request)), env=env, capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ConfigError(f"reasoning-gym cannot generate {name}: {cause or f'exit code {done.returncode}'}")
    return pickle.loads(done.stdout)
