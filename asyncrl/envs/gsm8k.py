"""GSM8K (Cobbe et al., 2021; MIT licence): its data set and reward."""

import math
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from asyncrl.data import columns
from asyncrl.envs import answers
from asyncrl.envs.answers import SCALES
from asyncrl.errors import ConfigError, one_line
from asyncrl.models.reasoning import after_reasoning
from asyncrl.types import Row, Trajectory

__all__ = ["load", "reward", "score"]

_Values = tuple[Decimal | Fraction, ...]

# A minus sign counts unless it joins two things, as in "10-3". A comma counts only before three digits.
_SIGN = r"(?:(?<![\w)])-)?"
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_GOLD = re.compile(rf"{_SIGN}(?:\\?\$)?{_DIGITS}(?:[eE][+-]?\d{{1,3}})?")  # spreadsheets write 1.2E+03
_TERM = r"\d[\d,]{0,30}(?:\.\d{1,30})?"
_VALUE = re.compile(
    rf"(?=[-\d.\\])(?P<sign>{_SIGN})(?:"
    rf"(?:(?P<whole>\d{{1,30}})(?: ?(?=\\)| | and ))?"
    rf"(?P<fraction>\\frac\{{ ?-?{_TERM} ?\}}\{{ ?{_TERM} ?\}}|{_TERM} ?/ ?{_TERM})"
    rf"|(?P<digits>{_DIGITS})(?:(?:[eE]| ?(?:\\times|\\cdot|[x*]) ?10\^\{{?)(?P<power>[+-]?\d{{1,3}})\}}?)?"
    rf")(?: (?P<scale>{'|'.join(SCALES)})\b)?"
)
# Digits that are no value: the 2 of "cm^2" and the zeros of "3:00".
_NO_VALUE = re.compile(r"(?:(?<=[a-z]{2})|(?<=[\d ]m)) ?\^(?:[23]|\{[23]\})|(?<=\d):00\b")

# What makes a number one part of something larger, when it stands just before or just after it.
_SYMBOL = r"(?:[+/^]|\\(?:times|cdot|div|pm))"
_OPERATOR = rf"(?:{_SYMBOL}|\*|\b(?:x|plus|minus|times|divided by)\b)"
_BEFORE = re.compile(
    rf"(?:[\w)}}%] ?{_SYMBOL} ?\(?|[\d)] ?{_OPERATOR} ?\(?|\d(?:[x:]| - )"  # arithmetic
    r"|(?:\w_|[<^]|(?<![-=>])>) ?\{?"  # an index, a power or a bound
    r"|\\(?:sqrt|frac|binom|overline|log|ln|sin|cos|tan|pi|[lgn]eq?)\b[^ =]* ?|\}\{[^{}]*"  # an argument
    r"|\d(?: ?[a-z%]+)?,? \(?or (?:[a-z]+ )?|between \S+ and |\bnot )$"  # a hedge
)
_AFTER = re.compile(
    rf"\)? ?{_OPERATOR} ?[-\d(\\]|[:(.]\d| ?(?:\^|_[\d{{]|\+ ?[a-z]\b)"  # arithmetic
    r"| ?\\(?!approx|end|text|checkmark)[a-z]|\.\\overline"  # a command, such as \pi
    r"| ?[xyz]\b(?!-[a-z]{2})|[abd-fi-knp-rt-w]\b(?!\.m)"  # a letter that is not a unit
    r"| (?:squared|cubed|and a half|or (?:more|less|fewer))\b"
)
# A mark holds one number, so a list, a range or "3 hours 30 minutes" is no answer.
_ANOTHER = re.compile(
    r" ?(?!(?:in|for|per|on|at|after|over|every)\b)[a-z%]*(?: [a-z]+ ?,)?"  # the unit
    r"[ ,;&-]*(?:(?:and|to) )?-?(?:\d|\\frac)"
    r"|[^.]{0,40}\b(?:or|maybe)\b[^.]{0,20}\d"
    r"|[a-z ,;]{0,20}(?:[-+*/=] ?\d|\\(?:times|cdot|div))| ?- ?[a-z]\b"
)
_NEAR = 60  # characters on each side that are looked at, which keeps the time linear


def score(completion: str, answer: str | float, *, strict: bool = False) -> float:
    """1.0 if the completion's answer equals `answer` (GSM8K's answer field, or a bare number), else 0.0.

    Its answer is the first number marked by `####`, `\\boxed{}` or answer tags after any reasoning, so
    listing guesses does not pay. With no such mark it is the last number, unless `strict`.
    """
    values, marked = _extract(completion)
    return float(_gold(answer) in values and (marked or not strict))


def reward(completion: str, row: Row, trajectory: Trajectory | None = None) -> float:
    """Scores against the row's answer, and logs as `formatted` whether a number was marked."""
    values, marked = _extract("" if answers.cut_off_in_reasoning(trajectory) else completion)
    if trajectory is not None:
        trajectory.info["formatted"] = marked and bool(values)
    return float(_gold(columns.answer(row)[1]) in values)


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
        fault = f"cannot get GSM8K from the Hugging Face hub ({one_line(error)})"
        raise ConfigError(f"{fault}; {advice}") from error
    rows: list[dict[str, Any]] = parquet.read_table(path).to_pylist()
    return rows


def _extract(completion: str) -> tuple[_Values, bool]:
    """Returns the values that the answer can mean, and whether it was marked."""
    text = answers.visible(completion)
    marks = answers.marks(text)
    for mark in marks:
        if any(map(str.isdigit, "".join(mark.parts))):
            first, *others = (_marked(_plain(part)) for part in mark.parts)
            factorial = mark.boxed and mark.parts[0].endswith("!")
            return () if factorial or any(other != first for other in others) else first, True
    if any(mark.boxed for mark in marks):
        return (), True
    for line in reversed(text.splitlines()):
        if re.search(r"[\d½¼¾⅓⅔]", line) and (numbers := list(_VALUE.finditer(_plain(line)))):
            return _values(numbers[-1]), False
    return (), False


def _plain(text: str) -> str:
    return _NO_VALUE.sub("", answers.without_text_commands(answers.plain(text)))


def _marked(text: str) -> _Values:
    """The first number, or else the result of a calculation such as `9 * 2 = 18`."""
    text = re.sub(r"(^|= ?)- ", r"\1-", text.replace(r"\approx", "="))
    working, _, result = text.rpartition("=")
    for part in [text] if re.search(r"\bor\b|, |;", working) else [text, result, working]:
        number = _VALUE.search(part)
        if number and not _ANOTHER.match(part[number.end() :][:_NEAR]) and (values := _values(number)):
            before = part[: number.start()][-_NEAR:]
            return () if re.search(r"(?:\b[a-z] ?-|\\frac\{.*) ?$", before) else values
    return ()


def _values(number: re.Match[str]) -> _Values:
    """Nothing if the number is part of an expression. "5 million" means 5 too, if millions were asked for."""
    line, (start, end) = number.string, number.span()
    if _BEFORE.search(line[max(start - _NEAR, 0) : start]) or _AFTER.match(line[end : end + _NEAR]):
        return ()
    sign, digits = number["sign"], number["digits"]
    value: Decimal | Fraction
    if digits:
        value = _decimal(f"{sign}{digits}e{number['power'] or 0}")
    else:
        top, bottom = (Fraction(_decimal(term)) for term in re.findall(rf"-?{_TERM}", number["fraction"]))
        if not bottom:
            return ()
        value = (int(number["whole"] or 0) + top / bottom) * (-1 if sign else 1)
    return (value, value * SCALES[number["scale"]]) if number["scale"] and end - start < _NEAR else (value,)


def _gold(answer: str | float) -> Decimal:
    if type(answer) is int or (isinstance(answer, str) and answer.isdecimal()):
        return Decimal(answer)
    if isinstance(answer, float) and math.isfinite(answer):
        return Decimal(str(answer))
    text = after_reasoning(str(answer)).rpartition("####")[2].strip().removesuffix(".")
    if not _GOLD.fullmatch(text):
        raise ConfigError(f"the answer must be a number or end in '#### NUMBER', not {answer!r:.60}")
    return _decimal(text)


def _decimal(number: str) -> Decimal:
    return Decimal(re.sub(r"[\\$,]", "", number))
