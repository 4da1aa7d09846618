"""Reads an image from wherever a row or a message has it, and decodes it as a viewer would show it."""

import base64
import hashlib
import io
import os
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from asyncrl.data.image_parts import EMPTY_PART, is_encoded, is_remote, unwrap
from asyncrl.errors import ConfigError, one_line, require

MAX_PIXELS = 80_000_000
MAX_BYTES = 256 << 20
FETCH_SECONDS = 30
THUMBNAIL = (160, 160)
_ON_ITS_SIDE = (5, 6, 7, 8)  # EXIF orientations


class ImageFile(Struct, frozen=True):
    """An image that has been read, and not yet decoded."""

    content: bytes | Image.Image
    name: str  # for errors

    def digest(self) -> str:
        if isinstance(image := self.content, bytes):
            return hashlib.sha256(image).hexdigest()[:32]
        with self._opened() as image:
            about = image.mode, image.size, image.getpalette(), image.info
            return hashlib.sha256(image.tobytes() + repr(about).encode()).hexdigest()[:32]

    def size(self) -> tuple[int, int]:
        """Width and height, upright."""
        with self._opened() as image:
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE
            is_turned &= image.format != "TIFF"  # Pillow has turned its size already
            return (image.height, image.width) if is_turned else image.size

    def check(self) -> None:
        """Finds a damaged file, several times faster than decoding it."""
        with self._opened() as image:
            if image is self.content:  # a PIL image, which `verify` and `draft` would spoil
                return
            if image.format == "PNG":
                image.verify()
            else:
                image.draft(None, THUMBNAIL)
                image.load()

    def decode(self) -> Image.Image:
        """Upright, in 8-bit sRGB, on white. Of an animation, the first frame."""
        with self._opened() as image:
            return _in_rgb(ImageOps.exif_transpose(image))

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        too_large = f"{self.name} has more than {MAX_PIXELS // 10**6} million pixels; scale it down"
        try:
            content = self.content
            image = Image.open(io.BytesIO(content)) if isinstance(content, bytes) else content
            if image.format == "EPS":  # Pillow would run it as a program
                raise UnidentifiedImageError
            require(image.width * image.height <= MAX_PIXELS, too_large)
            require(image.width and image.height, f"{self.name} has no pixels")
            yield image
        except ConfigError:
            raise
        except Image.DecompressionBombError:
            raise ConfigError(too_large) from None
        except UnidentifiedImageError:
            raise ConfigError(f"{self.name} is in no format that can be read; use PNG or JPEG") from None
        except Exception as error:  # the errors of Pillow's decoders have no common base
            raise ConfigError(f"{self.name} is damaged: {one_line(error)}") from None


def read_image(source: Any, folder: str = "", *, fetch: bool = False) -> ImageFile:
    """A relative path starts from `folder`. Raises ConfigError."""
    source = unwrap(source)
    require(source is not None, EMPTY_PART)
    match source:
        case Image.Image():
            return ImageFile(source, "the image")
        case bytes() | bytearray() | memoryview():
            return ImageFile(bytes(source), "the image")
        case np.ndarray() if (
            source.dtype == np.uint8 and source.ndim > 1 and source.shape[2:] in ((), (3,), (4,))
        ):
            return ImageFile(Image.fromarray(source), "the image")
        case str() if source.startswith("data:") or is_encoded(source):
            return ImageFile(_from_base64(source.rpartition(",")[2]), "the image")
        case str() if is_remote(source):
            name = f"the image {source.partition('?')[0]:.200}"  # a query may hold a key
            require(fetch, f"{name} is on the network; download it, or pass --fetch-images")
            return ImageFile(_download(source, name), name)
        case str() | os.PathLike():
            path = Path(folder, _local_path(os.fspath(source)))
            return ImageFile(_from_file(path), f"the image {path}")
    raise ConfigError(f"an image must be a path, bytes, a PIL image or a data URL, not {source!r:.60}")


def thumbnail(image: Image.Image) -> bytes:
    small, file = image.copy(), io.BytesIO()
    small.thumbnail(THUMBNAIL)
    small.info.clear()
    small.save(file, "JPEG")
    return file.getvalue()


def _local_path(text: str) -> str:
    text = text.strip().removeprefix("file://").replace("\\", "/")  # the data may come from Windows
    return os.path.expanduser(text)  # noqa: PTH111 (Path's raises for a name such as "~a.png")


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise ConfigError(f"the image is not valid base64: {error}") from None


def _from_file(path: Path) -> bytes:
    name = f"the image {path!s:.300}"
    try:
        require(path.is_file(), f"{name} {'is not a file' if path.exists() else 'does not exist'}")
        require(path.stat().st_size <= MAX_BYTES, f"{name} is larger than {MAX_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{name} cannot be read: {error.strerror}") from None


def _download(url: str, name: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=FETCH_SECONDS) as response:
            content: bytes = response.read(MAX_BYTES + 1)
    except Exception as error:  # the errors of sockets and of HTTP have no common base
        raise ConfigError(f"{name} cannot be fetched: {one_line(error)}") from None
    require(len(content) <= MAX_BYTES, f"{name} is larger than {MAX_BYTES >> 20} MiB")
    return content


def _in_rgb(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16 bits to 8, and ignores transparency and colour profiles."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float32)
        is_16_bit = image.mode.startswith("I;16") or values.max() > 255
        white = 65535 if is_16_bit else 1 if image.mode == "F" and values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers also ignore a profile that does not fit
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")
