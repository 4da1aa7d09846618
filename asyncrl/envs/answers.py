"""Finds the answers that a reply marks, and removes formatting that does not change a value."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from asyncrl.models.reasoning import REASONING_ENDED, after_reasoning
from asyncrl.types import Trajectory

SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}

_ANSWER_TAG = re.compile(r"<answer>|<\|begin_of_box\|>")
_ANSWER_END = re.compile(r"</answer>|<\|end_of_box\|>")
_TOKEN = re.compile(
    r"<[/|\uff5c]?(?:[A-Za-z]|0x)[\w:\u2581-]{0,60}[/|\uff5c]?>|\[/?(?:[A-Z_]{4,30}|(?:control_|unused)\d+)\]"
)
_BLANKS = re.compile(r"[ \t\r]{2,}|[\t\r]")
_HEADING = re.compile(
    r"(?m)^ ?#{1,6}[ *]{1,4}(?:[^\w\s] )?(?P<step>\(?Step )?\(?(?P<number>\d\d?)(?:\.\d)?"
    r"(?:(?P<stop>[.):]| -(?= [A-Z])|\ufe0f\u20e3)[ *]+(?P<title>\S)|[ *]+(?P<capital>[A-Z])|\)?$)"
)
_MARK = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-z]) ?|(?<!#)####(?!#)")
_BRACE = re.compile(r"\\.|[{}]")
_BOX_TO_LINE_END = re.compile(r"[^$\n]*")
_LINE = re.compile(r"(?:(?!####|\\boxed).)*")
_STARTS_WITH_WORD = re.compile(r"[ *_]*[^\W\d]")
_LIKE_A_TITLE = re.compile(r"[a-zA-Z]{2}|^ ?\d[.):] ?$")
_LISTED = re.compile(r"(?is)[\W_]*|.*\bor\b.*|[^.!?]*(?:\band\b|[,;])[^.!?]*")

_SYMBOLS = str.maketrans({
    "\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{MULTIPLICATION SIGN}": r"\times ", "·": r"\cdot ",
    "÷": r"\div ", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ",
    "≈": r"\approx ", "\N{UNION}": r"\cup ", "∈": r"\in ", "∅": r"\emptyset ", "√": "sqrt", "~": " ",
    "²": "^2", "³": "^3", "½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}", "⅓": r"\frac{1}{3}",
    "⅔": r"\frac{2}{3}", "\N{FULLWIDTH COMMA}": ",", "\N{FULLWIDTH COLON}": ":", "。": ".",
})  # fmt: skip
_ARGUMENT = r"(\{[^{}]*\}|\\[a-z]+|\w)"
_REWRITES: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3}(?!\d))": "",  # 1{,}000
        r"(?<=\d)\{,\}(?=\d)": ".",
        r"(?<=[\d)xyz])\*\*(?=[\d(])": "^",
        r"(?s)\A(?!.*\\begin).*\\\\[a-z{].*": lambda found: found[0].replace("\\\\", "\\"),  # escaped twice
        r"\\\\": r"\\\\ ",  # so that the end of a matrix row cannot start a command
        r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|boxed|rm|bf)(?![a-zA-Z])|\\?[$€£¥]|\*\*|`": "",
        r"(?<!\\)\\(?:[ ,;:!()\[\]]|q?quad)": " ",
        r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf)|mbox|boldsymbol) ?\{": r"\\text{",
        r"\\(?:(?:text)?color\{\w+\}|underline)(?=\{)": r"\\text",
        r"\\[dtc](frac|binom)": r"\\\1",
        r"(?<![a-z\\])sqrt ?(?:\(([^()]*)\)|(\d+))": r"\\sqrt{\1\2}",
        rf"\\(frac|binom) ?{_ARGUMENT} ?{_ARGUMENT}": r"\\\1{\2}{\3}",
        r"\{\{([^{}]*)\}\}": r"{\1}",
        r"\^ ?(?:\{ ?\\circ ?\}|\\circ)|\\degree": "°",
        r"(?<=\d)(?:\^\{?\\text\{(?:st|nd|rd|th)\}\}?|(?:st|nd|rd|th)\b)": "",
        r"\\pmod ?(\d+)": r"\\pmod{\1}",
        r"\\%": "%",
        r"\\langle": "(",
        r"\\rangle": ")",
        r"\\[lc]?dots": "...",
        r"\s+": " ",
    }.items()
]
_TEXT = re.compile(r"\\text\{((?:[^{}]|\{[^{}]*\})*)\}")


class Mark(NamedTuple):
    """What a box or `####` holds. Boxes that the reply lists together are one mark with several parts."""

    parts: list[str]
    boxed: bool


def cut_off_in_reasoning(trajectory: Trajectory | None) -> bool:
    """Whether the prompt opened the reasoning and the reply never closed it, which its text cannot show."""
    return trajectory is not None and trajectory.info.get(REASONING_ENDED) is False


def visible(completion: str) -> str:
    """Returns the reply without reasoning, special tokens and headings' numbers. Answer tags become boxes."""
    before, *tagged = _ANSWER_TAG.split(after_reasoning(completion))
    text = before + "".join(map(_as_box, tagged))
    return _without_heading_numbers(_BLANKS.sub(" ", _TOKEN.sub(" ", text)).strip())


def marks(text: str) -> list[Mark]:
    found: list[Mark] = []
    end = 0
    while start := _MARK.search(text, end):
        gap, boxed = text[end : start.start()], start[0] != "####"
        content, end = _content(text, start.end(), boxed)
        if not content.strip(" *$\\[(.") or (not boxed and _STARTS_WITH_WORD.match(content)):
            continue  # an echo of the instructions, or a heading
        if boxed and found and found[-1].boxed and len(gap) < 50 and _LISTED.fullmatch(gap):
            found[-1].parts.append(content)
        else:
            found.append(Mark([content], boxed))
    if any(mark.boxed for mark in found):  # then `#### 1st step` and `#### 1.` are headings too
        return [mark for mark in found if mark.boxed or not _LIKE_A_TITLE.search(mark.parts[0])]
    return found


def plain(text: str) -> str:
    """Returns one line, with one spelling for each symbol, and no spacing, currency or maths delimiters."""
    text = text if text.isascii() and "~" not in text else text.translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def without_text_commands(text: str) -> str:
    return " ".join(_TEXT.sub(r" \1 ", text).split())


def closing_brace(text: str, start: int) -> int | None:
    """The position of the brace that closes the one at `start`."""
    return next((position for position, depth in _depths(text, start) if depth == 0), None)


def _depths(text: str, start: int) -> Iterator[tuple[int, int]]:
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        yield brace.start(), depth


def _content(text: str, start: int, boxed: bool) -> tuple[str, int]:
    """Returns what the mark that ends at `start` holds, and where that ends."""
    if boxed and text.startswith("{", start):
        end = closing_brace(text, start)
        if end is None:  # the reply was cut off, so "12" may be the start of 125
            return "?", len(text)
        return text[start + 1 : end], end + 1
    line = (_BOX_TO_LINE_END if boxed else _LINE).match(text, start)
    assert line
    return line[0], line.end()


def _as_box(tagged: str) -> str:
    """`tagged` follows an opening tag. A sentence or a mark in it is read like the rest of the reply."""
    inside, *after = _ANSWER_END.split(tagged, maxsplit=1)
    ends_a_sentence = inside.rstrip(" .\n")[-1:].isdigit() and re.search(r" (?!and)[a-z]{3,}[ .:]", inside)
    sentence = ends_a_sentence or re.match(r"(?s)\s*[A-Za-z]{2,}:? .*\d", inside)
    bare = after and not sentence and not _MARK.search(inside)
    return (rf"\boxed{{{inside.strip()}}}" if bare else f"\n{inside}\n") + "".join(after)


def _without_heading_numbers(text: str) -> str:
    """`#### 2. Double it` is a heading, but `#### 18. That is all.` at the end of a reply is an answer."""
    last_digit = len(text) - next((n for n, char in enumerate(reversed(text), 1) if char.isdigit()), 0)
    last_line = text.rfind("\n", 0, last_digit)
    seen = False

    def replace(heading: re.Match[str]) -> str:
        nonlocal seen
        title = heading["title"] or heading["capital"] or ""
        numbered = heading["stop"] and (seen or heading["number"] == "1")
        if heading["step"] or numbered or (title and heading.start() <= last_line):
            seen = True
            return title
        return heading[0]

    return _HEADING.sub(replace, text) if "#" in text else text
