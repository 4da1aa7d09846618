"""Images inside a conversation's text and tokens, so that code which compares prompts tells them apart.

In text an image is a mark, which holds its number and the text that the processor expands it to. In a
prompt's tokens that number, which is negative, stands for each token that the vision tower fills.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec import Struct

from asyncrl.data.image_parts import Part, image_part
from asyncrl.types import ImageSpan

_EDGE = f"\N{OBJECT REPLACEMENT CHARACTER}{secrets.token_hex(8)}"  # random, so no other text is a mark
_MARK = re.compile(f"({_EDGE}-[0-9]+:.*?{_EDGE})", re.DOTALL)
_HIDDEN = f"{_EDGE}?"


class ImageSyntax(Struct, frozen=True):
    placeholder: str  # what the chat template writes for an image
    token: str  # each of which the vision tower fills
    token_id: int


class Processed(Struct, frozen=True):
    """An image as the model takes it."""

    digest: str
    expansion: str  # the text that takes the placeholder's place
    count: int  # of the tokens in it that the vision tower fills
    pixels: bytes
    thumbnail: bytes


def make_mark(number: int, expansion: str) -> str:
    return f"{_EDGE}{number}:{expansion}{_EDGE}"


def has_marks(text: str) -> bool:
    return _EDGE in text


def numbers_in(text: str) -> list[int]:
    return [_read(mark)[0] for mark in _MARK.findall(text)]


def replace_marks(text: str, other: str) -> str:
    return _MARK.sub(other, text)


def split_parts(text: str, syntax: ImageSyntax) -> Iterator[Part]:
    """For a chat template. A placeholder that is part of the text is hidden until `fill_placeholders`."""
    for piece in filter(None, _MARK.split(text)):
        is_mark = has_marks(piece)
        yield image_part("") if is_mark else {"type": "text", "text": hide_placeholders(piece, syntax)}


def hide_placeholders(text: str, syntax: ImageSyntax) -> str:
    return text.replace(syntax.placeholder, _HIDDEN)


def fill_placeholders(rendered: str, contents: Sequence[str], syntax: ImageSyntax) -> str:
    """Puts the marks of `contents` where the template has written its placeholder."""
    marks = [mark for content in contents for mark in _MARK.findall(content)]
    pieces = [piece.replace(_HIDDEN, syntax.placeholder) for piece in rendered.split(syntax.placeholder)]
    if len(pieces) != len(marks) + 1:
        raise ValueError(f"the chat template shows {len(pieces) - 1} of these {len(marks)} images")
    return "".join(itertools.chain(*zip(pieces, [*marks, ""], strict=True)))


def encode_marked(text: str, encode: Callable[[str], list[int]], syntax: ImageSyntax) -> list[int]:
    """All of the text is tokenized at once, as the processor does it."""
    pieces = [_read(p) if place % 2 else (syntax.token_id, p) for place, p in enumerate(_MARK.split(text))]
    numbers = iter([number for number, piece in pieces for _ in range(piece.count(syntax.token))])
    tokens = encode("".join(piece for _, piece in pieces))
    return [next(numbers) if token == syntax.token_id else token for token in tokens]


def find_spans(
    prompt: Sequence[int], images: Mapping[int, Processed], syntax: ImageSyntax
) -> tuple[tuple[int, ...], tuple[ImageSpan, ...]]:
    """Returns the tokens that the model gets, and where its images are."""
    places, spans = [place for place, token in enumerate(prompt) if token < 0], []
    while places:
        image = images[prompt[places[0]]]
        spans.append(ImageSpan(places[0], places[image.count - 1] + 1, image.digest, image.pixels))
        del places[: image.count]
    return tuple(syntax.token_id if token < 0 else token for token in prompt), tuple(spans)


def _read(mark: str) -> tuple[int, str]:
    number, _, expansion = mark[len(_EDGE) : -len(_EDGE)].partition(":")
    return int(number), expansion
