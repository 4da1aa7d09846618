"""Decides whether two maths answers are the same. Importing it loads sympy, which takes a second."""

import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy

from asyncrl.envs.answers import SCALES
from asyncrl.envs.notation import Answer, Group, Relation, Term, explicit, is_clock

_ROUNDED_DIGITS = 4  # the fewest significant digits with which a decimal stands for 1/3 or pi
_DIGITS = 120  # expressions are evaluated to this many digits, of which the last 20 may be noise
_SIZES = ("0.3719", "1.6183", "5.7721", "13.093", "211.43")  # of the values given to variables
_KEEP_CASE = ConversionConfig(lowercase_symbols=False)
_UNORDERED = ("list", "set", "union")

_DECIMAL = re.compile(
    r"([+-]? ?(?:\d+\.?\d*|\.\d+))(?:\.\.\.)?(?:(?:[eE]| ?(?:\\times|\\cdot|\*) ?10\^\{?)([+-]?\d{1,4})\}?)?"
)
_NAME = re.compile(
    r"(?:[^\W\d]|[\\ |]|(?<=_)(?:\d|\{[^{}]*\}))+(?:\^\{-1\})?(?:\([^()]*\))?|\\frac(?:\{[A-Z]+\}){2}"
)
_SUM_OF_NAMES = re.compile(r"[a-z]+(?: ?[-+] ?[a-z]+)+")


def same(gold: Answer, given: Answer) -> bool:
    if gold == given:
        return True
    if _is(gold, "choice") or _is(given, "choice"):
        return _same_choice(gold, given)
    if _is(gold, *_UNORDERED) or _is(given, *_UNORDERED):
        return _same_collection(gold, given)
    if isinstance(gold, Relation) or isinstance(given, Relation):
        return _same_relation(gold, given)
    if _is(gold, "ratio") or _is(given, "ratio"):
        return _same_ratio(gold, given)
    if isinstance(gold, Group) and isinstance(given, Group):
        if gold.kind != given.kind:
            gold, given = _as_vector(gold), _as_vector(given)
        return gold.kind == given.kind and _in_order(gold.items, given.items)
    return isinstance(gold, Term) and isinstance(given, Term) and _same_term(gold, given)


def _is(answer: Answer, *kinds: str) -> bool:
    return isinstance(answer, Group) and answer.kind in kinds


def _items(answer: Answer, *kinds: str) -> Sequence[Answer]:
    return answer.items if isinstance(answer, Group) and answer.kind in kinds else (answer,)


def _in_order(gold: Sequence[Answer], given: Sequence[Answer]) -> bool:
    return len(gold) == len(given) and all(map(same, gold, given))


def _as_vector(group: Group) -> Group:
    rows = [_items(row, "()") for row in group.items]
    if group.kind == "matrix" and (len(rows) == 1 or all(len(row) == 1 for row in rows)):
        return Group("()", tuple(entry for row in rows for entry in row))
    return group


def _same_choice(gold: Answer, given: Answer) -> bool:
    """`(C) 12` is the same as `C` and as `12`. If both have a letter, the letter decides."""
    golds, givens = _items(gold, "choice"), _items(given, "choice")
    if len(golds) == len(givens):
        return golds[0] == givens[0]
    return any(same(one, other) for one in golds for other in givens)


def _same_collection(gold: Answer, given: Answer) -> bool:
    if isinstance(gold, Relation) and _name(gold) and isinstance(gold.sides[-1], Group):
        return same(gold.sides[-1], given)
    if isinstance(given, Relation) and _name(given) and isinstance(given.sides[-1], Group):
        return same(gold, given.sides[-1])
    if (_is(gold, "()") and _is(given, "list")) or (_is(gold, "list") and _is(given, "()")):
        return _in_order(_items(gold, "()", "list"), _items(given, "()", "list"))
    golds, givens = list(_items(gold, *_UNORDERED)), _items(given, *_UNORDERED)
    if len(golds) == 1:  # one answer, perhaps written twice
        return bool(givens) and all(same(golds[0], each) for each in givens)
    if len(set(map(_name, golds)) - {None}) > 1 and not any(map(_name, givens)):  # x = 1, y = 2
        return _in_order(golds, givens)
    for each in givens:
        if (match := next((one for one in golds if same(one, each)), None)) is None:
            return False
        golds.remove(match)
    return not golds


def _name(answer: Answer) -> Answer | None:
    """The `x` of `x = 5`, the `f(x)` of `f(x) = 2x`, the `(x, y)` of `(x, y) = (1, 2)`, or `AB : BC`."""
    if not isinstance(answer, Relation) or not set(answer.signs) <= {"=", "~"}:
        return None
    names = _items(answer.sides[0], "()", "ratio")
    return answer.sides[0] if all(isinstance(n, Term) and _NAME.fullmatch(n.text) for n in names) else None


def _same_relation(gold: Answer, given: Answer) -> bool:
    if not isinstance(given, Relation):
        return any(same(value, given) for value in _results(gold))
    if not isinstance(gold, Relation):
        asked_for = given.signs == ("=",) and _SUM_OF_NAMES.fullmatch(_text(given.sides[0]))
        return any(same(gold, value) for value in (given.sides[1:] if asked_for else _results(given)))
    if (name := _name(gold)) and _name(given) and same(name, given.sides[0]):
        return any(same(one, other) for one in _results(gold) for other in _results(given))
    if gold.signs != given.signs:
        return False
    symmetric = gold.signs in (("=",), ("!=",))
    if _in_order(gold.sides, given.sides) or (symmetric and _in_order(gold.sides, given.sides[::-1])):
        return True
    sides = [_expression(side) for side in (*gold.sides, *given.sides)]
    if len(sides) != 4 or None in sides or (name and sides[1].is_number):  # 2x = 10 does not solve for x
        return False
    factor = sympy.simplify((sides[0] - sides[1]) / (sides[2] - sides[3]))
    return bool(factor.is_number and (factor.is_positive or (symmetric and factor.is_negative)))


def _results(answer: Answer) -> Sequence[Answer]:
    """The values in `x = 2 + 3 = 5` or `\\sqrt{2} \\approx 1.41`, provided that they agree."""
    if not isinstance(answer, Relation) or not set(answer.signs) <= {"=", "~"}:
        return ()
    sides = answer.sides[1:] if _name(answer) else answer.sides
    if all(same(sides[0], side) for side in sides[1:]):
        return sides
    values = [_expression(side) for side in sides]
    if any(value is None or not value.is_number for value in values):
        return sides[-1:] if _name(answer) else ()
    close = all(abs(value - values[0]) <= abs(values[0]) / 20 for value in values)
    return sides if close and "~" in answer.signs else ()


def _same_ratio(gold: Answer, given: Answer) -> bool:
    clock = re.fullmatch(r"(\d\d?):([0-5]\d)", _text(gold))
    unlike_a_ratio = clock and (math.gcd(int(clock[1]), int(clock[2])) > 1 or clock[2].startswith("0"))
    if unlike_a_ratio or is_clock(gold) or is_clock(given):
        return bool(_times(gold) & _times(given))
    ours, theirs = _ratio(gold), _ratio(given)
    if len(ours) != len(theirs) or None in ours + theirs or all(each == 0 for each in theirs):
        return False
    return all(_equal(ours[0] * y, theirs[0] * x) for x, y in zip(ours, theirs, strict=True))


def _ratio(answer: Answer) -> list[Any]:
    terms = [_expression(item) for item in _items(answer, "ratio")]
    return terms if len(terms) > 1 else [*terms, sympy.S.One]


def _times(answer: Answer) -> set[tuple[int, int]]:
    """The hours and minutes that it can mean: two, if it lacks "am" or "pm"."""
    if not (found := re.fullmatch(r"(\d\d?)(?::(\d\d))?", _text(answer))):
        return set()
    hour, unit = int(found[1]), answer.unit if isinstance(answer, Term) else ""
    halves = {"am": [0], "pm": [12]}.get(unit, [0, 12] if 0 < hour <= 12 else [hour // 12 * 12])
    return {(hour % 12 + half, int(found[2] or 0)) for half in halves}


def _text(answer: Answer) -> str:
    return ":".join(item.text for item in _items(answer, "ratio") if isinstance(item, Term))


def _same_term(gold: Term, given: Term) -> bool:
    if is_clock(gold) or is_clock(given):
        return bool(_times(gold) & _times(given))
    a, b = gold.text.replace(" ", ""), given.text.replace(" ", "")
    if gold.is_word or re.fullmatch("[A-H]", a):
        return a.casefold() == b.casefold()
    if gold.unit and given.unit and gold.unit != given.unit and {gold.unit, given.unit} != {"°", "rad"}:
        return False
    if "base" in gold.unit + given.unit:
        return a.lstrip("0") == b.lstrip("0")
    if _DECIMAL.fullmatch(a) and (metric := re.fullmatch(r"([\d.]+) ([gmsJKLNVW])", given.text)):
        return _same_term(gold, Term(metric[1], metric[2].lower()))  # beside a gold number, "5 m" is metres
    if a == b and given.unit in (gold.unit, ""):
        return True
    if (theirs := _expression(given)) is None or (ours := _expression(gold)) is None:
        return False
    return any(
        _equal(ours * factor, theirs) or _rounds_to(ours * factor, b) or _rounds_to(theirs / factor, a)
        for factor in _factors(gold.unit, given.unit, ours)
    )


def _factors(gold_unit: str, given_unit: str, gold: Any) -> Iterator[Any]:
    """What the gold number may be multiplied by, when only one side names a unit such as percent."""
    # A gold 0.5 is a half, so 0.5% is wrong. A gold 50 may be a count of percent.
    share = given_unit == "%" and not gold_unit and gold.is_number and 0 < abs(gold) < 1
    if not share and {gold_unit, given_unit} != {"°", "rad"}:
        yield sympy.S.One
    sizes = {"%": sympy.Rational(1, 100), "°": sympy.pi / 180, **SCALES}
    if (factor := sympy.S(sizes.get(gold_unit, 1)) / sizes.get(given_unit, 1)) != 1:
        yield factor


def _rounds_to(exact: Any, text: str) -> bool:
    """Whether `text` is a correct rounding of a value that no decimal can write in full."""
    found = _DECIMAL.fullmatch(text)
    if not found or not re.search(r"\.0*[1-9]", found[1]) or not (exact.is_number and exact.is_real):
        return False
    if exact.is_Rational and pow(10, exact.q.bit_length(), exact.q) == 0:
        return False
    _, digits, exponent = _decimal(found).as_tuple()
    allowed = max(sympy.Integer(10) ** exponent / 2, abs(exact) / 10**15)  # a printed float ends in noise
    return len(digits) >= _ROUNDED_DIGITS and bool(abs(exact - _parse(text)) <= allowed)


def _equal(a: Any, b: Any) -> bool:
    """Whether the terms of the difference cancel, at several values of the variables. Size plays no part."""
    if a == b:
        return True
    terms = sympy.Add.make_args(a - b)
    for point in _points(sorted(a.free_symbols | b.free_symbols, key=str)):
        values = [term.xreplace(point).evalf(_DIGITS) for term in terms]
        if any(x < 0 for x in point.values()) and not all(value.is_real for value in values):
            continue  # outside the domain, as for ln(x)
        if not all(value.is_number and value.is_finite for value in values):
            return bool(sympy.simplify(a - b) == 0)
        if abs(sum(values)) * 10 ** (_DIGITS - 20) > max(map(abs, values)):
            return False
    return True


def _points(symbols: Sequence[Any]) -> Iterator[dict[Any, Any]]:
    """Positive values of several sizes and in both orders, then each variable negative in turn."""
    unrelated = [sympy.log(sympy.prime(n + 2)).evalf(_DIGITS) for n in range(len(symbols))]
    for size in _SIZES if symbols else _SIZES[:1]:
        unrelated.reverse()
        yield {x: sympy.Float(size, _DIGITS) * value for x, value in zip(symbols, unrelated, strict=True)}
    for negative in symbols:
        yield {x: value * (-3 if x == negative else 1) for x, value in zip(symbols, unrelated, strict=True)}


def _expression(answer: Answer) -> Any:
    return _parse(answer.text) if isinstance(answer, Term) else None


def _decimal(found: re.Match[str]) -> Decimal:
    return Decimal(f"{found[1].replace(' ', '')}e{found[2] or 0}")


@lru_cache(maxsize=1024)
def _parse(text: str) -> Any:
    """The exact value of one expression, or None."""
    if found := _DECIMAL.fullmatch(text):
        return sympy.Rational(*_decimal(found).as_integer_ratio())
    try:
        parsed = latex2sympy(explicit(text), normalization_config=None, conversion_config=_KEEP_CASE)
        exact = {number: sympy.Rational(str(number)) for number in parsed.atoms(sympy.Float)}
        value = parsed.xreplace({**exact, sympy.Symbol("i"): sympy.I}).doit()
    except Exception:  # the parser raises no narrower type
        return None
    return value if isinstance(value, sympy.Expr) and not value.has(sympy.nan, sympy.zoo) else None
