"""Finds the images in a row's columns, and puts them into its prompt. It opens none of them."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from asyncrl.data.columns import find
from asyncrl.data.image_parts import (
    Part,
    image_part,
    images_of,
    is_decoded,
    is_encoded,
    is_remote,
    parts_of,
    text_part,
    unwrap,
)
from asyncrl.data.nested import parse_cell
from asyncrl.data.text import Numbered
from asyncrl.errors import require
from asyncrl.types import Row

IMAGES = ("images", "image")
FOLDER = "image_folder"  # the column that says where a row's relative paths start
TAG = "<image>"  # in a prompt, where the row's next image goes
_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic|heif|svg|ppm|pgm)\s*\Z", re.IGNORECASE)
_IMAGE_TYPE_IN_TEXT = re.compile(r"""["']type\\?["']: *\\?["'](image|input_image)""")


def images_in(row: Row) -> list[Any]:
    """Returns the images in the column `images` or `image`, unless it holds other data, like Docker tags."""
    column, values = _column(row)
    if values and not any(_is_image(value, folder_of(row)) for value in values):
        warnings.warn(f"{column!r} holds no images, so the model is not shown it", stacklevel=1)
        return []
    return values


def has_images(row: Row, folder: str = "") -> bool:
    """Whether the row has images, in their own column or in a column of messages."""
    if any(_is_image(each, folder or folder_of(row)) for each in _column(row)[1]):
        return True
    for value in row.values():
        if isinstance(value, str):
            if value.startswith("[") and _IMAGE_TYPE_IN_TEXT.search(value):
                return True
        elif _is_list_of_dicts(value) and images_of(each for each in value if isinstance(each, Mapping)):
            return True
    return False


def folder_of(row: Row) -> str:
    return folder if isinstance(folder := row.get(FOLDER), str) else ""


def place_images(given: Sequence[Mapping[str, Any]], images: Sequence[Any]) -> list[dict[str, Any]]:
    """Puts the images into empty image parts, or else at each <image>, or else before the user's text."""
    messages = [*map(dict, given)]
    contents = [parts_of(each.get("content")) for each in messages]
    if not any(map(_is_empty_image, (part for parts in contents for part in parts))):
        for message, parts in zip(messages, contents, strict=True):
            parts[:] = parts if message["role"] == "assistant" else _split_at_tags(parts)
    places = [part for parts in contents for part in parts if _is_empty_image(part)]
    if not places and len(images_of(messages)) == len(images):  # the column repeats them
        return messages
    if not places:
        first = next((n for n, each in enumerate(messages) if each["role"] == "user"), 0)
        contents[first][:0] = places = [image_part(None) for _ in images]
    fault = f"the prompt has places for {len(places)} images, and the row has {len(images)}"
    require(len(places) == len(images), fault)
    for place, image in zip(places, images, strict=True):
        place["image"] = image
    return [
        message | {"content": parts} if any("image" in part for part in parts) else message
        for message, parts in zip(messages, contents, strict=True)
    ]


def with_folder(numbered: Numbered, folder: Path) -> Numbered:
    """Adds the column from which a row's relative paths start, if it has images."""
    for number, row in numbered:
        if FOLDER not in row and has_images(row, str(folder)):
            row[FOLDER] = str(folder)
        yield number, row


def _column(row: Row) -> tuple[str, list[Any]]:
    column, value = find(row, IMAGES) or ("", ())
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):  # as a CSV cell holds it
        value = value if (parsed := parse_cell(value)) is None else parsed
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    values = value if is_list else [value]
    return column, [each for each in values if each is not None and not (isinstance(each, str) and not each)]


def _is_image(value: Any, folder: str) -> bool:
    if isinstance(value, Mapping):
        return unwrap(value) is not value
    if not isinstance(value, str):
        return is_decoded(value) or isinstance(value, bytes | os.PathLike)
    is_named = value.startswith("data:") or is_encoded(value) or is_remote(value) or _SUFFIX.search(value)
    return bool(is_named) or os.path.isfile(Path(folder, value))  # noqa: PTH113 (a long name is no error)


def _is_list_of_dicts(value: Any) -> bool:
    """Looks only at the first item, since a column may hold thousands of token ids."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _is_empty_image(part: Part) -> bool:
    return "image" in part and part["image"] is None


def _split_at_tags(parts: list[Part]) -> list[Part]:
    return [each for part in parts for each in (_around_tags(part["text"]) if "text" in part else [part])]


def _around_tags(text: str) -> Iterator[Part]:
    for piece in filter(None, re.split(f"({TAG})", text)):
        yield image_part(None) if piece == TAG else text_part(piece)
