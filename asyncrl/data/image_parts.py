"""Finds the images in messages. It opens none of them."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

Part = dict[str, Any]  # {"type": "text", "text": ...} or {"type": "image", "image": ...}

EMPTY_PART = "an image part is empty; give it an image, or give the row `images`"
# How a data URL starts, and JPEG, PNG, GIF and WebP in base64.
_ENCODED_STARTS = ("data:image/", "/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")
_IMAGE_TYPES = ("image", "image_url", "input_image")
# Content comes first: the path beside it may be that of another machine.
_SOURCE_KEYS = ("bytes", "data", "base64", "image", "image_url", "source", "url", "path")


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
    if not not_text or not all(map(is_decoded, not_text)):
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


def _inside(wrapper: Mapping[str, Any]) -> Any:
    return next((wrapper[key] for key in _SOURCE_KEYS if wrapper.get(key) is not None), None)


def is_decoded(value: Any) -> bool:
    """Whether it is a PIL image, or an array of pixels such as Gymnasium renders."""
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and value.shape[2:] in ((3,), (4,))
    return is_picture(value)
