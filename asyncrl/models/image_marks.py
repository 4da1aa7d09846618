"""Images inside a conversation's text and tokens, so that code which compares prompts tells them apart.

Each distinct image has a negative number. In text an image is a *mark*: a delimited string with that number
and the text that the processor expands the image to. In a prompt's tokens the number replaces each image
token, until `find_spans` puts those back for the model.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec import Struct

from asyncrl.data.image_parts import Part, image_part
from asyncrl.types import ImageSpan

# Random, so that no other text is taken for a mark.
_DELIMITER = f"\N{OBJECT REPLACEMENT CHARACTER}{secrets.token_hex(8)}"
_MARK = re.compile(f"({_DELIMITER}-[0-9]+:.*?{_DELIMITER})", re.DOTALL)
_HIDDEN = f"{_DELIMITER}?"  # replaces a placeholder that is only text, while a template renders it


class ImageSyntax(Struct, frozen=True):
    placeholder: str  # what the chat template writes for an image
    token: str  # the image token, whose embedding the vision tower's output replaces
    token_id: int


class Processed(Struct, frozen=True):
    """An image as the model takes it."""

    digest: str
    expansion: str  # the text that takes the placeholder's place
    count: int  # of the image tokens in it
    pixels: bytes
    thumbnail: bytes


def make_mark(number: int, expansion: str) -> str:
    return f"{_DELIMITER}{number}:{expansion}{_DELIMITER}"


def has_marks(text: str) -> bool:
    return _DELIMITER in text


def numbers_in(text: str) -> list[int]:
    return [_read_mark(mark)[0] for mark in _MARK.findall(text)]


def replace_marks(text: str, other: str) -> str:
    return _MARK.sub(other, text)


def split_parts(text: str, syntax: ImageSyntax) -> Iterator[Part]:
    """Yields a message's parts for a template. Placeholders in the text hide until `fill_placeholders`."""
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
    """Tokenizes the whole text at once, as the processor does. Image tokens become their image's number."""
    split = enumerate(_MARK.split(text))  # marks are at the odd places
    pieces = [_read_mark(piece) if place % 2 else (syntax.token_id, piece) for place, piece in split]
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


def _read_mark(mark: str) -> tuple[int, str]:
    number, _, expansion = mark[len(_DELIMITER) : -len(_DELIMITER)].partition(":")
    return int(number), expansion
