"""Turns an image into the model's input. That happens once, and engine and learner share the result."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor
from transformers import PROCESSOR_MAPPING

from asyncrl.config.generator import Generator
from asyncrl.data.image_files import thumbnail
from asyncrl.errors import ConfigError, one_line, require
from asyncrl.models import loading
from asyncrl.models.chat import hub_options
from asyncrl.models.folders import locate, processor_source
from asyncrl.models.image_marks import ImageSyntax, Processed

_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_HEADER_BYTES = 8  # of packed pixels, for their size before compression
_DELIMITER_TOKENS = 4  # the most tokens that open and close an image, or one of its tiles


class ImageProcessor:
    def __init__(
        self,
        model: str,
        options: Mapping[str, Any],
        image_options: Mapping[str, Any],
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """Pixels are rounded to `dtype`, as the model would round them."""
        config = loading.read_config(locate(model)[0], options)
        require(loading.takes_images(config), f"{model} is a text-only model, and cannot be shown images")
        try:
            kind = _for_images_alone(PROCESSOR_MAPPING[type(config)])
            self.processor = kind.from_pretrained(processor_source(model), **hub_options(options))
            placeholder, token_id = str(self.processor.image_token), config.image_token_id
        except Exception as error:  # it runs each family's own code
            fault = f"the image processor of {model} cannot be loaded"
            raise ConfigError(f"{fault}: {one_line(error)}") from error
        settings = self.processor.image_processor
        for name in image_options:
            require(hasattr(settings, name), f"{type(settings).__name__} has no option {name!r}")
        if image_options:
            self.processor.image_processor = type(settings).from_dict(settings.to_dict() | {**image_options})
        self.syntax = ImageSyntax(placeholder, self.processor.tokenizer.decode([token_id]), token_id)
        self.chat_template = self.processor.chat_template or self.processor.tokenizer.chat_template
        require(self.chat_template, f"{model} has no chat template, which would say where images go")
        self._dtype = dtype

    def __call__(self, image: Image.Image, digest: str) -> Processed:
        with _explaining_refusal(image.size):
            inputs = self.inputs(self.syntax.placeholder, [image])
        tokens = inputs["input_ids"][0].tolist()
        tensors = {
            name: (each.to(self._dtype) if each.is_floating_point() else each).contiguous()
            for name, each in inputs.items()
            if name not in _PER_TOKEN
        }
        expansion = self.processor.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        count = tokens.count(self.syntax.token_id)
        return Processed(digest, expansion, count, _pack_pixels(tensors), thumbnail(image))

    def count_tokens(self, size: tuple[int, int]) -> int:
        """An upper bound, from the width and the height alone."""
        with _explaining_refusal(size):
            counts = self.processor._get_num_multimodal_tokens(image_sizes=[size[::-1]])
        tokens, pieces = int(counts["num_image_tokens"][0]), int(counts["num_image_patches"][0])
        tiles = pieces if pieces < tokens else 1  # or else they are patches, several to a token
        return tokens + _DELIMITER_TOKENS * (tiles + 1)

    def inputs(self, text: str, images: list[Image.Image]) -> dict[str, Tensor]:
        """The processor's own result for a prompt."""
        found = self.processor(images=[images], text=[text], add_special_tokens=False, return_tensors="pt")
        return {name: each for name, each in found.items() if isinstance(each, Tensor)}

    def save_settings(self, folder: Path) -> None:
        """Overwrites the files copied from the source model, so an export processes images as in training."""
        self.processor.image_processor.save_pretrained(folder)
        if (path := folder / "processor_config.json").exists():
            config = json.loads(path.read_bytes())
            config.pop("image_processor", None)  # it would be read in place of the file above
            path.write_text(json.dumps(config, indent=2))
        if isinstance(self.chat_template, str):
            (folder / "chat_template.jinja").write_text(self.chat_template, encoding="utf-8")


def processor_for(
    spec: Generator, adapter: str | None = None, dtype: torch.dtype = torch.float32
) -> ImageProcessor | None:
    """Returns None if the run shows no images."""
    if not spec.images:
        return None
    return ImageProcessor(adapter or spec.model, spec.options, spec.image_options, dtype)


def unpack_pixels(packed: bytes) -> dict[str, Tensor]:
    size, data = int.from_bytes(packed[:_HEADER_BYTES]), memoryview(packed)[_HEADER_BYTES:]
    return safetensors.torch.load(pyarrow.decompress(data, size, "zstd", asbytes=True))


@contextmanager
def _explaining_refusal(size: tuple[int, int]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each family's processor raises its own kinds
        fault = f"the model's processor refuses an image of {size[0]} by {size[1]} pixels"
        raise ConfigError(f"{fault}: {one_line(error)}") from error


def _pack_pixels(tensors: dict[str, Tensor]) -> bytes:
    """Compressed, since processors repeat frames and add masks as large as the image."""
    data = safetensors.torch.save(tensors)
    return len(data).to_bytes(_HEADER_BYTES) + bytes(pyarrow.compress(data, "zstd", asbytes=True))


def _for_images_alone(kind: Any) -> Any:
    """The parts for video and audio need further packages, such as torchvision."""

    class ImagesAlone(kind):  # type: ignore[misc]
        @classmethod
        def get_attributes(cls) -> list[str]:
            return ["image_processor", "tokenizer"]

    return ImagesAlone
