"""GSM8K (Cobbe et al., 2021; MIT licence): its data set and reward."""

import math
import re
from decimal import Decimal
from typing import Any

from asyncrl.data import columns
from asyncrl.errors import ConfigError, one_line
from asyncrl.types import Row, Trajectory

__all__ = ["load", "reward", "score"]

# A minus sign counts unless it joins two things, as in "10-3". A comma counts only before three digits.
_NUMBER = r"(?:(?<![\w)])-)?(?:\\?\$)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_ANY = re.compile(_NUMBER)
_SCIENTIFIC = re.compile(r"-?\d+(\.\d+)?[eE][+-]?\d{1,3}")
_MARKED = re.compile(rf"####[ \t*]*({_NUMBER})|\\boxed\{{[^\d{{}}-]*(?:\\\w+\{{)?[^\d{{}}-]*?({_NUMBER})")


def score(completion: str, answer: str | float, *, strict: bool = False) -> float:
    """1.0 if the completion's answer equals `answer` (GSM8K's answer field, or a bare number), else 0.0.

    Its answer is the first number marked by `####` or `\\boxed{}`, so listing guesses does not pay.
    With no such mark it is the last number, unless `strict`.
    """
    return float(_extract(completion, strict) == _gold(answer))


def reward(completion: str, row: Row, trajectory: Trajectory | None = None) -> float:
    """Scores against the row's answer, and logs as `formatted` whether `####` or a box marked it."""
    if trajectory is not None:
        trajectory.info["formatted"] = _extract(completion, strict=True) is not None
    return score(completion, columns.answer(row)[1])


def _check(row: Row) -> None:
    column, answer = columns.answer(row)
    try:
        _gold(answer)
    except ConfigError as error:
        raise ConfigError(f"{error}, in {column!r}; for other answers, see --reward") from None


reward.check = _check  # type: ignore[attr-defined]


def load(split: str = "train") -> list[dict[str, Any]]:
    """Returns the rows of openai/gsm8k, from the Hugging Face hub or its cache."""
    from huggingface_hub import hf_hub_download
    from pyarrow import parquet

    try:
        path = hf_hub_download("openai/gsm8k", f"main/{split}-00000-of-00001.parquet", repo_type="dataset")
    except Exception as error:  # its network errors have no common base
        flag = "--data" if split == "train" else "--eval-data"
        advice = f"pass {flag} FILE.jsonl, with a 'question' and an 'answer' on each line"
        raise ConfigError(
            f"cannot get GSM8K from the Hugging Face hub ({one_line(error)}); {advice}"
        ) from error
    rows: list[dict[str, Any]] = parquet.read_table(path).to_pylist()
    return rows


def _extract(text: str, strict: bool) -> Decimal | None:
    text = text.replace("{,}", ",").replace("\N{MINUS SIGN}", "-")
    if marked := _MARKED.search(text):
        follows = text[marked.end() :][:1]
        compound = marked[2] and ("frac" in marked[0] or "sqrt" in marked[0] or follows in ("/", "^"))
        return None if compound else _value(marked[1] or marked[2])
    numbers = [] if strict else _ANY.findall(text)
    return _value(numbers[-1]) if numbers else None


def _gold(answer: str | float) -> Decimal:
    if type(answer) is int or (isinstance(answer, str) and answer.isdecimal()):
        return Decimal(answer)
    if isinstance(answer, float) and math.isfinite(answer):
        return Decimal(repr(answer))
    text = str(answer).rpartition("####")[2].strip().removesuffix(".")
    if _SCIENTIFIC.fullmatch(text):  # as a spreadsheet writes large numbers
        return Decimal(text)
    number = _ANY.fullmatch(text)
    if number is None:
        raise ConfigError(f"the answer must be a number or end in '#### NUMBER', not {answer!r:.60}")
    return _value(number[0])


def _value(number: str) -> Decimal:
    return Decimal(re.sub(r"[\\$,]", "", number))
