"""A script that generates a reasoning-gym task's entries. It reads its request, and writes them, as pickles.

Some tasks depend on Python's hash seed or on the global random state. A run can only resume with the same
rows, so they are made in a process that fixes both.
"""

import pickle
import random
import sys
import zlib
from contextlib import redirect_stdout
from itertools import islice
from typing import Any

import numpy as np
import reasoning_gym

_TEST_EVERY = 10
_SEED_GAP = 10_000_019  # the library makes entry n from seed + n, so close seeds share their entries


def generate(name: str, test: bool, size: int, seed: int, options: dict[str, Any]) -> list[dict[str, Any]]:
    """A question's hash decides its split. Two seeds would not do: small tasks repeat their questions."""
    seed = seed * _SEED_GAP % 2**31
    random.seed(seed)
    np.random.seed(seed)
    tries = 2 * size * (_TEST_EVERY if test else 1) + 200
    entries = reasoning_gym.create_dataset(name, size=tries, seed=seed, **options)
    return list(islice((each for each in entries if _is_test(each["question"]) == test), size))


def _is_test(question: str) -> bool:
    return zlib.crc32(question.encode()) % _TEST_EVERY == 0


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):  # some tasks print
        made = generate(*pickle.load(sys.stdin.buffer))
    pickle.dump(made, sys.stdout.buffer)
