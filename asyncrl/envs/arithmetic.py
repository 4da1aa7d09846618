"""One-step word problems, easy enough for a 135M model to learn on a laptop."""

import random
from typing import Any

__all__ = ["word_problems"]

_NAMES = ("Ada", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gita", "Hugo", "Iris", "Jon")
_THINGS = ("apples", "books", "coins", "eggs", "marbles", "pencils", "shells", "stamps")


def word_problems(count: int, seed: int = 0) -> list[dict[str, Any]]:
    """Rows with a `question` that adds or takes away 2 to 9, and its `answer`."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        name, things, change = rng.choice(_NAMES), rng.choice(_THINGS), rng.randint(2, 9)
        if rng.random() < 0.5:
            start = rng.randint(2, 9)
            event, answer = f"gets {change} more", start + change
        else:
            answer = rng.randint(2, 9)
            event, start = f"gives away {change}", answer + change
        question = f"{name} has {start} {things} and {event}. How many {things} does {name} have now?"
        rows.append({"question": question, "answer": answer})
    return rows
