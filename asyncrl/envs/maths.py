"""A reward for answers in LaTeX, on math-verify: 1/2, 0.5 and \\frac{2}{4} are the same answer."""

from decimal import Decimal
from functools import lru_cache
from typing import Any

from asyncrl.data import columns
from asyncrl.errors import require
from asyncrl.types import Row

__all__ = ["reward", "score"]


def score(completion: str, answer: str | float) -> float:
    """1.0 if the completion's final answer equals `answer` (an expression or a worked solution), else 0.0.

    math-verify uses signals for its timeouts, so call this on a main thread, as reward workers do.
    """
    from math_verify import parse, verify

    gold = _gold(f"{Decimal(repr(answer)):f}" if isinstance(answer, float) else str(answer))
    if not gold:
        raise ValueError(f"the answer {answer!r:.60} is not an expression")
    return float(verify(gold, parse(completion)))


def reward(completion: str, row: Row) -> float:
    return score(completion, columns.answer(row)[1])


def _check(row: Row) -> None:
    column, answer = columns.answer(row)
    require(str(answer).strip(), f"{column!r} is empty")


reward.check = _check  # type: ignore[attr-defined]


@lru_cache(maxsize=256)
def _gold(answer: str) -> Any:
    from math_verify import parse

    answer = answer.rpartition("####")[2].strip()
    marked = "\\boxed" in answer or "$" in answer.replace("\\$", "")
    return parse(answer if marked else f"${answer}$") or parse(answer)
