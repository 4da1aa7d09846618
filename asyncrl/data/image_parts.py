"""Finds the images in a row or a message. It opens none of them."""

import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.data.columns import find
from asyncrl.data.nested import parse_cell
from asyncrl.data.text import Numbered
from asyncrl.errors import require
from asyncrl.types import Row

Part = dict[str, Any]  # {"type": "text", "text": ...} or {"type": "image", "image": ...}

IMAGES = ("images", "image")
FOLDER = "image_folder"  # the column that says where a row's relative paths start
TAG = "<image>"  # in a prompt, where the row's next image goes
EMPTY_PART = "an image part is empty; give it an image, or give the row `images`"
_ENCODED_STARTS = (
    "data:image/",
    "/9j/",
    "iVBORw0KGgo",
    "R0lGOD",
    "UklGR",
)  # or JPEG, PNG, GIF, WebP in base64
_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic|heif|svg|ppm|pgm)\s*\Z", re.IGNORECASE)
_IMAGE_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("image", "image_url", "url", "path", "source", "data", "bytes", "base64")
_IMAGE_TYPE_IN_TEXT = re.compile(r"""["']type\\?["']: *\\?["'](image|input_image)""")


def is_remote(source: Any) -> bool:
    source = source.get("url") or source.get("path") if isinstance(source, Mapping) else source
    return isinstance(source, str) and source.startswith(("http://", "https://"))


def is_encoded(value: Any) -> bool:
    """Whether it is an image in base64, alone or as a data URL."""
    return isinstance(value, str) and value.startswith(_ENCODED_STARTS) and " " not in value


def is_picture(value: Any) -> bool:
    """Whether it is a PIL image. Nothing is one unless Pillow has been imported."""
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def image_part(source: Any) -> Part:
    return {"type": "image", "image": source}


def as_part(part: Any) -> Part | None:
    """Reads a part of a message as transformers, OpenAI or Anthropic write it. An image may be left empty."""
    if not isinstance(part, Mapping):
        return image_part(part) if is_picture(part) else None
    if part.get("type") in _IMAGE_TYPES:
        source = next((part[key] for key in _SOURCE_KEYS if part.get(key) is not None), None)
        match source:
            case {"type": "base64", "data": str(data)}:
                source = f"data:,{data}"
            case {"url": str(url)}:
                source = url
        return image_part(source)
    return {"type": "text", "text": part["text"]} if isinstance(part.get("text"), str) else None


def mixed_parts(value: Any) -> list[Part] | None:
    """Reads an image, or a list of texts and images, as a tool or an environment may return one."""
    items = value if isinstance(value, list | tuple) else [value]
    is_image = [is_picture(each) or _is_frame(each) for each in items]
    if not any(is_image) or not all(
        image or isinstance(each, str) for each, image in zip(items, is_image, strict=True)
    ):
        return None
    return [{"type": "text", "text": each} if isinstance(each, str) else image_part(each) for each in items]


def parts_of(content: Any) -> list[Part]:
    """Of a content that `as_part` can read."""
    if isinstance(content, str | None):
        return [{"type": "text", "text": content}] if content else []
    return [*filter(None, map(as_part, content))]


def images_of(messages: str | Iterable[Mapping[str, Any]]) -> list[Any]:
    contents = () if isinstance(messages, str) else (dict(each).get("content") for each in messages)
    listed = (content for content in contents if isinstance(content, list | tuple))
    return [part["image"] for content in listed for part in parts_of(content) if "image" in part]


def text_of(content: Any, image: str = "") -> str:
    """With `image` in place of each image."""
    return "".join(part.get("text", image) for part in parts_of(content))


def without_images(messages: list[Any], image: str = "") -> list[Any]:
    """With `image` in place of each image."""
    return [
        {**each, "content": text_of(content, image)}
        if isinstance(content := each.get("content"), list)
        else each
        for each in messages
    ]


def images_in(row: Row) -> list[Any]:
    """Returns those of the row's `images` or `image`. That may also be other data, such as Docker's names."""
    column, values = _column(row)
    if values and not any(_is_image(value, folder_of(row)) for value in values):
        warnings.warn(f"{column!r} holds no images, so the model is not shown it", stacklevel=1)
        return []
    return values


def has_images(row: Row, folder: str = "") -> bool:
    """In its column for them, or in messages."""
    if any(_is_image(each, folder or folder_of(row)) for each in _column(row)[1]):
        return True
    for value in row.values():
        if isinstance(value, str):
            if value.startswith("[") and _IMAGE_TYPE_IN_TEXT.search(value):
                return True
        elif isinstance(value, list) and images_of(each for each in value if isinstance(each, Mapping)):
            return True
    return False


def folder_of(row: Row) -> str:
    return folder if isinstance(folder := row.get(FOLDER), str) else ""


def place_images(given: Sequence[Mapping[str, Any]], images: Sequence[Any]) -> list[dict[str, Any]]:
    """Into the empty image parts, or else at each <image>, or else before the first user message's text."""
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
    if not isinstance(value, str):
        is_stored = isinstance(value, Mapping) and any(value.get(key) is not None for key in _SOURCE_KEYS)
        return is_stored or _is_frame(value) or is_picture(value) or isinstance(value, bytes | os.PathLike)
    is_named = value.startswith("data:") or is_encoded(value) or is_remote(value) or _SUFFIX.search(value)
    return bool(is_named) or os.path.isfile(Path(folder, value))  # noqa: PTH113 (a long name is no error)


def _is_frame(value: Any) -> bool:
    """An array of pixels, as Gymnasium renders one."""
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] in ((3,), (4,))


def _is_empty_image(part: Part) -> bool:
    return "image" in part and part["image"] is None


def _split_at_tags(parts: list[Part]) -> list[Part]:
    return [each for part in parts for each in (_around_tags(part["text"]) if "text" in part else [part])]


def _around_tags(text: str) -> Iterator[Part]:
    for piece in filter(None, re.split(f"({TAG})", text)):
        yield image_part(None) if piece == TAG else {"type": "text", "text": piece}
