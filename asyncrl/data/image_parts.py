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
# How a data URL starts, and JPEG, PNG, GIF and WebP in base64.
_ENCODED_STARTS = ("data:image/", "/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")
_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic|heif|svg|ppm|pgm)\s*\Z", re.IGNORECASE)
_IMAGE_TYPES = ("image", "image_url", "input_image")
# Content comes first: the path beside it may be that of another machine.
_SOURCE_KEYS = ("bytes", "data", "base64", "image", "image_url", "source", "url", "path")
_IMAGE_TYPE_IN_TEXT = re.compile(r"""["']type\\?["']: *\\?["'](image|input_image)""")


def unwrap(source: Any) -> Any:
    """Takes an image out of the dicts in which `datasets` stores it, or in which an API takes it."""
    if not isinstance(source, Mapping) or (inner := _inside(source)) is None:
        return source
    return f"data:,{inner}" if source.get("type") == "base64" and isinstance(inner, str) else unwrap(inner)


def is_remote(source: Any) -> bool:
    return isinstance(url := unwrap(source), str) and url.startswith(("http://", "https://"))


def is_encoded(value: Any) -> bool:
    """Whether it is an image in base64, alone or as a data URL."""
    return isinstance(value, str) and value.startswith(_ENCODED_STARTS) and " " not in value


def is_picture(value: Any) -> bool:
    """Whether it is a PIL image. Nothing is one unless Pillow has been imported."""
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def image_part(source: Any) -> Part:
    return {"type": "image", "image": source}


def as_part(part: Any) -> Part | None:
    """Reads a part of a message as transformers, OpenAI or Anthropic write it. An image may be left empty."""
    if not isinstance(part, Mapping):
        return image_part(part) if is_picture(part) else None
    if part.get("type") in _IMAGE_TYPES:
        return image_part(unwrap(_inside(part)))
    return text_part(part["text"]) if isinstance(part.get("text"), str) else None


def mixed_parts(value: Any) -> list[Part] | None:
    """Reads an image, or a list of texts and images, as a tool or an environment may return one."""
    items = value if isinstance(value, list | tuple) else [value]
    not_text = [each for each in items if not isinstance(each, str)]
    if not not_text or not all(map(_is_decoded, not_text)):
        return None
    return [text_part(each) if isinstance(each, str) else image_part(each) for each in items]


def parts_of(content: Any) -> list[Part]:
    """Returns a message's content as parts, without those that are neither text nor images."""
    if isinstance(content, str | None):
        return [text_part(content)] if content else []
    return [*filter(None, map(as_part, content))]


def images_of(messages: str | Iterable[Mapping[str, Any]]) -> list[Any]:
    contents = () if isinstance(messages, str) else (dict(each).get("content") for each in messages)
    listed = (content for content in contents if isinstance(content, list | tuple))
    return [part["image"] for content in listed for part in parts_of(content) if "image" in part]


def text_of(content: Any, image: str = "") -> str:
    """Returns a message's content as text, with `image` in place of each image."""
    return "".join(part.get("text", image) for part in parts_of(content))


def without_images(messages: list[Any], image: str = "") -> list[Any]:
    """Returns the messages as text, with `image` in place of each image."""

    def text_only(message: Any) -> Any:
        return {**message, "content": text_of(message["content"], image)}

    return [text_only(each) if isinstance(each.get("content"), list) else each for each in messages]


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
        return _inside(value) is not None
    if not isinstance(value, str):
        return _is_decoded(value) or isinstance(value, bytes | os.PathLike)
    is_named = value.startswith("data:") or is_encoded(value) or is_remote(value) or _SUFFIX.search(value)
    return bool(is_named) or os.path.isfile(Path(folder, value))  # noqa: PTH113 (a long name is no error)


def _inside(wrapper: Mapping[str, Any]) -> Any:
    return next((wrapper[key] for key in _SOURCE_KEYS if wrapper.get(key) is not None), None)


def _is_decoded(value: Any) -> bool:
    """Whether it is a PIL image, or an array of pixels such as Gymnasium renders."""
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and value.shape[2:] in ((3,), (4,))
    return is_picture(value)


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
