"""A reward for answers in LaTeX: 1/2, 0.5 and \\frac{2}{4} are the same answer."""

import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal

from asyncrl.data import columns
from asyncrl.envs import answers, notation
from asyncrl.errors import ConfigError, require
from asyncrl.models.reasoning import after_reasoning
from asyncrl.types import Row, Trajectory

__all__ = ["reward", "score"]

_SECONDS = 5  # for one comparison, which 9^{9^{9^9}} would never finish
_LONGEST = 2000  # characters of an answer; the parser takes seconds over a longer one
_STATEMENT = re.compile(r"(?i)\banswers?\b(?: is| are|[ *]{0,3}:)[\s:*]*")
_SENTENCE_END = re.compile(r"(?<![ap]\.m)\.(?: |$)")
_MATHS = r"\$\$.+?\$\$|(?<!\\)\$(?! )[^$\n]+\$(?!\d)|\\\[.{1,999}?\\\]|\\\(.{1,999}?\\\)"
_KEPT = rf"{_MATHS}|\\(?:text|begin|end)\w*\{{[^{{}}]*\}}(?:\{{[lcr]+\}})?|\\[a-zA-Z]+"
_NOT_PROSE = "|".join([notation.FUNCTIONS, *answers.SCALES, "and|or|not|percent|degrees|[ap]m"])
_PROSE = re.compile(
    rf"(?s)({_KEPT})|\n|[.:!?](?: |$)|(?<![\w^])(?!(?:{_NOT_PROSE})\b)[^\W\d_]{{2,}}(?:'\w+)?"
)


def score(completion: str, answer: str | float) -> float:
    """1.0 if the completion's final answer equals `answer` (an expression or a worked solution), else 0.0.

    The time limit uses signals, so call this on a main thread, as reward workers do.
    """
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    from asyncrl.envs.equality import same

    gold = _gold(answer)

    def compare() -> bool:
        given = _final_answer(answers.visible(completion), in_words=_in_words(gold))
        return len(given) <= _LONGEST and same(gold, notation.read(answers.plain(given)))

    try:
        return float(timeout(_SECONDS)(compare)())
    except (TimeoutException, RecursionError, ArithmeticError, TypeError):  # sympy cannot evaluate the reply
        return 0.0


def reward(completion: str, row: Row, trajectory: Trajectory | None = None) -> float:
    return score("" if answers.cut_off_in_reasoning(trajectory) else completion, columns.answer(row)[1])


def _check(row: Row) -> None:
    column, answer = columns.answer(row)
    require(str(answer).strip(), f"{column!r} is empty")
    try:
        _gold(answer)
    except ConfigError as error:
        raise ConfigError(f"{error}, in {column!r}") from None


reward.check = _check  # type: ignore[attr-defined]


def _final_answer(text: str, in_words: bool = False) -> str:
    """The last box, else the last `####`, else what follows "answer is", else the last formula."""
    if marks := answers.marks(text):
        mark = next((mark for mark in reversed(marks) if mark.boxed), marks[-1])
        return ", ".join(mark.parts) if mark.boxed else _stated(mark.parts[0], in_words)
    _, *statements = _STATEMENT.split(text)
    if statements and (stated := _stated(statements[-1], in_words)):
        return stated
    if not in_words and (formulas := _formulas(text)):
        return formulas[-1]
    return text if len(text) < 100 else ""  # a bare answer, such as "x+y" or "even"


def _stated(text: str, in_words: bool) -> str:
    sentence = _SENTENCE_END.split(text.partition("\n")[0])[0]
    if in_words or re.match(r"\(?[A-H](?:\)|[.:]? ?$)", sentence):
        return sentence
    subject, verb, rest = sentence.rpartition(" is ")
    if verb and not re.search(r"\d", subject) and _formulas(rest):  # "The largest $n$ is 34"
        text = sentence = rest
    formulas = _formulas(text if text.startswith(("$$", "\\[")) else sentence)
    return sentence if re.search(r"\d.*\bor\b.*\d", sentence) and len(formulas) > 1 else [*formulas, ""][0]


def _formulas(text: str) -> list[str]:
    """The stretches between words of prose that hold a number or LaTeX."""
    stretches = _PROSE.sub(lambda found: found[1] or "\0", text).split("\0")
    trimmed = (
        re.sub(r"^(?:[ ,;:]|->|and |or |- )+|(?: a| and| or| not| \(|[ ,;-])+$", "", each)
        for each in stretches
    )
    return [_result(each) for each in trimmed if re.search(r"[\d$\\]", each)]


def _result(formula: str) -> str:
    """Working in prose, such as `3 x $4 = $12`, is seldom valid maths, so only its result is read."""
    working, _, result = formula.rpartition("=")
    arithmetic = not re.search(r"[\\^<>]|, |\b(?:or|and)\b", working)
    number = re.fullmatch(r" ?(-?\$?[\d.,]+%?)/?", result)
    return number[1] if arithmetic and number and re.search(r"[\d$]", working) else formula


def _in_words(gold: notation.Answer) -> bool:
    return isinstance(gold, notation.Term) and gold.is_word


def _gold(answer: object) -> notation.Answer:
    text = answers.plain(_gold_text(answer))
    braces = re.sub(r"\\[\\{}]", "", text)
    readable = re.search(r"[^\W_]|\\\{", text) and braces.count("{") == braces.count("}")
    require(readable, f"the answer {answer!r:.60} is not an expression")
    return notation.read(text)


def _gold_text(answer: object) -> str:
    if isinstance(answer, float):  # the digits after the 15th are noise, as in 0.1 + 0.2
        return "" if not math.isfinite(answer) else str(answer) if answer.is_integer() else f"{answer:.15g}"
    if type(answer) is int:
        return str(Decimal(answer))  # str() limits the digits of an int
    if answer is None or isinstance(answer, Mapping | bytes):
        return ""
    if not isinstance(answer, str):
        return ", ".join(map(_gold_text, answer)) if isinstance(answer, Iterable) else str(answer)
    text = after_reasoning(answer)
    if "\\boxed" not in text:
        text = text.rpartition("####")[2]
    outside = re.sub(_KEPT, " ", text, flags=re.S)
    words = sum(map(notation.is_word, re.findall(r"[^\W\d_]+", outside)))
    worked = words > 1 and not text[:1].isdigit()
    found = answers.visible(text)
    return _final_answer(found) if worked or answers.marks(found) or "\\boxed" in text else text
