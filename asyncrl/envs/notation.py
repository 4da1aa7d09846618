"""Reads the structure of a maths answer: its lists, tuples, sets, relations, words and units."""

import re
from dataclasses import dataclass
from itertools import product

from asyncrl.envs.answers import SCALES, without_text_commands


@dataclass(frozen=True)
class Term:
    """An expression or a word. `unit` may also be "%", "°", "am", "pm" or a base such as "base 2"."""

    text: str
    unit: str = ""
    is_word: bool = False


@dataclass(frozen=True)
class Group:
    """`kind` is "list", "set", "union", "matrix", "ratio", "choice", or the brackets, such as "[)"."""

    kind: str
    items: tuple["Answer", ...]


@dataclass(frozen=True)
class Relation:
    """Sides with a sign between each two, such as `a < b <= c`. "~" is "approximately"."""

    signs: tuple[str, ...]
    sides: tuple["Answer", ...]


Answer = Term | Group | Relation

FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt|pi"
_UNITS = {
    spelling: spellings.split()[0]
    for spellings in (
        "mm millimeter|cm centimeter|m meter metre|km kilometer|inch inches|ft foot feet|yd yard|mi mile mph|"
        "g gram|kg kilogram|lb pound|oz ounce|ml milliliter|l liter litre|s sec second|min minute|h hr hour|"
        "day|week|month|year|dollar|cent|° degree deg|rad radian|% percent|am a.m|pm p.m"
    ).split("|")
    for spelling in spellings.split()
}
_SYNONYMS = {
    r"(?i)\\(?:emptyset|varnothing)|^(?:none|no (?:real )?solutions?|(?:the )?empty set)$": r"\\{\\}",
    r"^\\mathbb ?\{?R\}? ?(?:\\setminus|\\backslash|-) ?\\\{([^,]+)\\\}$": r"(-\\infty,\1)\\cup(\1,\\infty)",
    r"^([a-z]) ?(?:\\neq?| !=) ?(-?[\d.]+)$": r"\1=(-\\infty,\2)\\cup(\2,\\infty)",
    r"\\mathbb ?\{?R\}?|^[Aa]ll real(?:s| numbers)$": r"(-\\infty,\\infty)",
    r"(?i)\+?(?<![a-z\\])inf(?:inity)?\b|(?<![\w)}])\+ ?\\infty": r"\\infty",
    r"(?i)^true$": "yes",
    r"(?i)^false$": "no",
    r"^(?:[A-Za-z ]*[a-z]{2}(?: is\b|:)|\\approx|=) ?(?=[-\d\\(])": "",  # "The answer is 5"
}
_SIGNS = {
    r"\le": "<=", r"\leq": "<=", r"\leqslant": "<=", r"\ge": ">=", r"\geq": ">=", r"\geqslant": ">=",
    r"\lt": "<", r"\gt": ">", r"\ne": "!=", r"\neq": "!=", r"\in": "=", r"\approx": "~",
}  # fmt: skip
_EXPLICIT = {
    rf"(?<![a-zA-Z\\])(?:np\.)?({FUNCTIONS})(?![a-zA-Z])": r"\\\1 ",
    r"\\sqrt ?(\[\d+\]|) ?(\w|\\pi)": r"\\sqrt\1{\2}",
    r"\\sqrt(\[\d*[13579]\])\{-([\d.]+)\}": r"(-\\sqrt\1{\2})",  # the real root
    r"([_^]) ?(?:\(([^()]*)\)|(-?\d+(?:\.\d+)?))": r"\1{\2\3}",
    r"(?<![\d.])(\d+)(?: (\d+/\d+)| ?(\\frac\{\d+\}\{\d+\}))": r"(\1+\2\3)",  # mixed numbers
    r"((?<![a-zA-Z\\_^])[a-ei-z]|\d) ?(?=\(|\\binom|\\frac)": r"\1\\cdot ",
    r"(\)|\}\{\d+\}) ?(?=[(\d]|\\binom|\\frac)": r"\1\\cdot ",
    r"(?<=\d) (?=\d)": "?",  # two numbers are no expression
    r"([\d.]+) ?°": r"(\\frac{\1\\pi}{180})",
    r"(\\gamma|(?<![a-zA-Z\\])[dI])(?!_)": r"\1_{0}",  # not Euler's constant, a differential or sqrt(-1)
}

_SEPARATOR = r"(?:[,;] ?)?(?:\\text\{ ?,? ?(?:and|or) ?\}|\b(?:and|or)\b)|[,;]"
_RELATION = r"[<>]=?|=|(?<= )!=|\\(?:[lg]eq(?:slant)?|[lg][et]|neq?|in|approx)(?![a-z])"
_BRACKET = r"(?P<open>[(\[{]|\\\{|\\begin)|(?P<close>[)\]}]|\\\}|\\end)"
_THOUSANDS = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)|^-?[1-9]\d{0,2}(?: \d{3})+$")
_MATRIX = re.compile(
    r"([^(\[]*?)[(\[]? ?\\begin\{(?:[pb]?matrix|array\} ?\{[lcr ]*)\}(.*)\\end\{\w+\} ?[)\]]?"
)
_SET_BUILDER = re.compile(r" ?[a-z] ?(?:\\in ?\(-\\infty,\\infty\) ?)?(?:\||\\mid|:)(.*[<>\\].*)")
_CHOICE = re.compile(r"(?:[Oo]ption |[Cc]hoice )?(?:\( ?([A-Ha-h]) ?\)|([A-H])(?:[).:]|$))[.:]?( .*|\d.*)?")
_BASE = re.compile(r"(-?\d[\dA-F.]*|[A-F][\dA-F]+) ?_ ?\{? ?(\d+) ?\}?")
_TEXT = r"\\text\{(?:[^{}]|\{-?\d\})*\}"
_UNIT = re.compile(
    r"(?<=[^ ^_+*/=-]) ?(?:(?P<sign>%|°(?: ?[CF])?)? ?"
    rf"(?:{_TEXT}(?:\^\{{?-?\d\}}?|[ /]|\\cdot|{_TEXT})*|[\u4e00-\u9fff]+)?"
    r"|(?<![a-zA-Z\\])(?P<bare>[AP]\.?M\.?|[a-z][a-z./]+(?: [a-z]{2,})*(?:\^\{?[23]\}?)?))(?<=\S)$"
)
# Words after a number that change its meaning, and so are no unit.
_QUALIFIER = re.compile(
    r"\d|\b(?:or|and|not?|more|less|least|most|half|halves|thirds?|(?!month)[a-z]+ths|squared|cubed|[eixyz]|pi)\b"
)
_LETTER = re.compile(r"(?<![a-zA-Z\\])[a-df-zA-Z]")  # outside a command, and not Euler's number
_VARIABLE = re.compile(r"(?:[a-df-zA-Z]|\\(?!pi|infty)[a-z]+)(?:_\{?\w+\}?)?(?:\([a-z]\))?")


def read(text: str) -> Answer:
    """`text` is what `answers.plain` returns."""
    text = re.sub(r"(?<!\.)\.$", "", text.strip()).strip()
    if whole := re.fullmatch(r"\\text\{([^{}]*)\}", text):
        inner = read(whole[1])
        return Term(inner.text, is_word=True) if isinstance(inner, Term) and inner.text.isalpha() else inner
    if not re.search(r"[(\[]|\\\{", text):  # (1,200) is a pair
        text = _THOUSANDS.sub(lambda number: re.sub("[, ]", "", number[0]), text)
    items = _elements(text)
    return items[0] if len(items) == 1 else Group("list", items)


def is_word(text: str) -> bool:
    """Letters are a word, and not a product, if they have a vowel and are not "ab", "abc" and so on."""
    return text[1:].isalpha() and bool(re.search("(?i)[aeiou]", text)) and text not in "abcdefgh"


def is_clock(answer: Answer) -> bool:
    return isinstance(answer, Term) and answer.unit in ("am", "pm")


def explicit(expression: str) -> str:
    """Spells out what math-verify's parser rejects or misreads. It takes 2(3) for 2 + 3, for example."""
    expression = re.sub(r"(\d*)\.(\d*)\\(?:overline|bar) ?\{?(\d+)\}?", _repeating_decimal, expression)
    for pattern, replacement in _EXPLICIT.items():
        expression = re.sub(pattern, replacement, expression)
    return expression


def _repeating_decimal(found: re.Match[str]) -> str:
    whole, fixed, repeated = found.groups()
    return f"({whole or 0}.{fixed}0+{repeated}/{'9' * len(repeated)}{'0' * len(fixed)})"


def _elements(text: str) -> tuple[Answer, ...]:
    return tuple(_item(each) for part in _split(text, _SEPARATOR)[::2] if part for each in _both_signs(part))


def _item(text: str) -> Answer:
    bare = without_text_commands(text)
    for pattern, replacement in _SYNONYMS.items():
        if re.search(pattern, bare):
            text = bare = re.sub(pattern, replacement, bare)
    if (choice := _CHOICE.fullmatch(bare)) and not re.search(r"^ ?[+*/(]|\b[A-H]\b", choice[3] or ""):
        letter = Term((choice[1] or choice[2]).upper())
        return Group("choice", (letter, read(choice[3]))) if choice[3] else letter
    if len(parts := _split(text, _RELATION)) > 1 and all(parts):
        return _relation(tuple(_SIGNS.get(sign, sign) for sign in parts[1::2]), tuple(map(_item, parts[::2])))
    if len(parts := _split(text, r"\\cup(?![a-z])")) > 1:
        return Group("union", tuple(map(_item, parts[::2])))
    if matrix := _MATRIX.fullmatch(text):
        return _matrix(*matrix.groups())
    if group := _bracketed(text):
        return group
    term = _term(text)
    if len(parts := _split(term.text, ":")) > 1 and not is_clock(term):
        return Group("ratio", tuple(map(_term, parts[::2])))
    return term


def _matrix(factor: str, body: str) -> Group:
    def entry(text: str) -> Answer:
        return read(f"{factor}({text})" if factor.strip() else text)

    rows = [row.split("&") for row in re.split(r"\\\\(?: \[\w+\])?", body) if row.strip()]
    return Group("matrix", tuple(Group("()", tuple(map(entry, row))) for row in rows))


def _bracketed(text: str) -> Answer | None:
    enclosed = re.fullmatch(r"([(\[]|\\?\{)(.*?)([)\]]|\\?\})", text)
    if not enclosed or len(_split(text, r"(?<=[)\]}])(?=.)")) > 1:  # (a)(b) is not in one pair of brackets
        return None
    opening, inside, closing = enclosed.groups()
    parts = _split(inside, _SEPARATOR)[::2]
    if opening == r"\{" and (builder := _SET_BUILDER.fullmatch(inside)):
        return read(builder[1])
    if opening == r"\{" or (opening == "{" and len(parts) > 1):
        return Group("set", _elements(inside))
    if len(parts) == 1:
        return read(inside) if opening == "{" and "choose" not in inside else None
    # No interval includes infinity, and only a pair can be an interval.
    opening = "(" if len(parts) > 2 or "infty" in parts[0] else opening
    closing = ")" if len(parts) > 2 or "infty" in parts[1] else closing
    return Group(opening + closing, tuple(map(_item, parts)))


def _term(text: str) -> Term:
    bare = without_text_commands(text)
    if base := _BASE.fullmatch(bare):
        return Term(base[1], f"base {base[2]}")
    if re.sub("[ ']", "", bare).isalpha() and any(map(is_word, bare.split())):
        return Term(bare, is_word=True)
    if not (found := _UNIT.search(text)) or not found[0]:
        return Term(bare)
    value, unit = without_text_commands(text[: found.start()]), without_text_commands(found[0]).lower()
    words = re.findall(r"[a-z.]+|[%°]", unit) or [""]
    known = [_UNITS.get(word.rstrip(".")) or _UNITS.get(word.removesuffix("s"), "") for word in words]
    a_product = found["bare"] and not known[0] and not (len(words[0]) > 3 and is_word(words[0]))
    a_condition = not any(known) and _LETTER.search(re.sub(r"\d[eE]", "", value))  # "n is even"
    an_argument = unit == "°" and re.search("sin|cos|tan|cot|sec|csc", value)
    if a_product or a_condition or an_argument or _QUALIFIER.search(re.sub(r"\^\S+", "", unit)):
        return Term(bare)
    return Term(value, words[0] if words[0] in SCALES else next(filter(None, known), ""))


def _relation(signs: tuple[str, ...], sides: tuple[Answer, ...]) -> Relation:
    """Writes `a > b` as `b < a`, and `1 < x <= 2` as `x = (1, 2]`, so that the forms compare equal."""
    if all(sign.startswith(">") for sign in signs):
        signs, sides = tuple(sign.replace(">", "<") for sign in reversed(signs)), sides[::-1]
    if not all(sign.startswith("<") for sign in signs):
        return Relation(signs, sides)
    texts = [side.text if isinstance(side, Term) else "" for side in sides]
    if len(sides) == 2 and _VARIABLE.fullmatch(texts[0]) and not _LETTER.search(texts[1]):
        signs, sides = ("<", *signs), (Term(r"-\infty"), *sides)
    elif len(sides) == 2 and _VARIABLE.fullmatch(texts[1]) and not _LETTER.search(texts[0]):
        signs, sides = (*signs, "<"), (*sides, Term(r"\infty"))
    elif len(sides) != 3 or not _VARIABLE.fullmatch(texts[1]):
        return Relation(signs, sides)
    brackets = ("(" if signs[0] == "<" else "[") + (")" if signs[1] == "<" else "]")
    return Relation(("=",), (sides[1], Group(brackets, (sides[0], sides[2]))))


def _both_signs(text: str) -> list[str]:
    """Every choice of sign for each `\\pm`. With a `\\mp` the signs go together. A set expands its own."""
    first, *rest = re.split(r"\\(pm|mp)(?![a-z])", text)
    signs, pieces = rest[::2], rest[1::2]
    if r"\{" in first or len(signs) > 4:
        return [text]
    together = [["+-"[(sign == "mp") ^ flip] for sign in signs] for flip in (False, True)]
    choices = together if "mp" in signs else product("+-", repeat=len(signs))
    return [first + "".join(map(str.__add__, choice, pieces)) for choice in choices]


def _split(text: str, separator: str) -> list[str]:
    """Like `re.split` with a group, but only outside brackets."""
    parts, start, depth = [], 0, 0
    for token in re.finditer(rf"(?P<separator>{separator})|{_BRACKET}", text):
        depth += bool(token["open"]) - bool(token["close"])
        if token["separator"] is not None and depth == 0:
            parts += [text[start : token.start()].strip(), token[0]]
            start = token.end()
    return [*parts, text[start:].strip()]
