"""Running commands in a folder like a user's."""

import os
import subprocess
import sys

TRAIN = [sys.executable, "-m", "asyncrl", "train"]
REWARD = """
from helper import vowels

def score(completion, row):
    return {"vowels": vowels(completion), "length": len(completion) / 100}

def broken(completion, row):
    return row["city"]
"""


def make_project(folder):
    """A user's folder, with packages whose names asyncrl also uses."""
    (folder / "data.jsonl").write_text(
        "".join(f'{{"question": "{n} + 1?", "answer": {n + 1}}}\n' for n in range(6))
    )
    (folder / "reward.py").write_text(REWARD)
    (folder / "helper.py").write_text("def vowels(text): return sum(map(text.count, 'aeiou'))")
    for name in ("actors", "pipelines"):
        (folder / name).mkdir()
        (folder / name / "__init__.py").write_text("raise ImportError('this is the user\\'s own')")
    return (
        "--data=data.jsonl --reward reward.py:score --groups-per-step 2 --max-new-tokens 8 --out run".split()
    )


def call(command, folder, **env):
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, env=os.environ | env, timeout=500
    )
