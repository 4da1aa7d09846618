"""Gives vLLM images that are already processed, so that it computes on the learner's pixels and tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

from asyncrl.errors import first_few, require
from asyncrl.models.image_processor import ImageProcessor, unpack_pixels
from asyncrl.types import ImageSpan


class VllmImages:
    def __init__(self, llm: Any, processor: ImageProcessor) -> None:
        self._own_processor = llm.renderer.get_mm_processor()
        self._cache = llm.renderer.mm_processor_cache
        self._most_tokens = llm.input_processor.mm_encoder_cache_size
        self._token_id = processor.syntax.token_id
        self._refusals = 0
        self._item(processor(Image.new("RGB", (256, 64)), "").pixels)

    def prompt(
        self, tokens: Sequence[int], images: Sequence[ImageSpan], tower_version: int
    ) -> dict[str, Any]:
        """Send it before the next `await`: this cache and the engine's must see the same order."""
        places = [self._place(tokens, image) for image in images]
        keys = [f"{image.digest}.{tower_version}.{self._refusals}" for image in images]
        for key in keys if self._cache else ():
            self._cache.touch_sender_cache_item(key)
        items = [self._unless_sent(image, key) for image, key in zip(images, keys, strict=True)]
        return {
            "type": "multimodal",
            "mm_kwargs": MultiModalKwargsItems({"image": items}),
            "mm_hashes": {"image": keys},
            "mm_placeholders": {"image": places},
        }

    def note_refusal(self) -> None:
        """The images of a refused request count as sent, so from now on all get other keys."""
        self._refusals += 1

    def _place(self, tokens: Sequence[int], image: ImageSpan) -> Any:
        is_image = torch.tensor(tokens[image.start : image.end]) == self._token_id
        if (count := int(is_image.sum())) > self._most_tokens:
            advice = "lower its size with --image-options, or raise the engine's max_num_batched_tokens"
            raise ValueError(f"an image has {count} tokens, and vLLM takes {self._most_tokens}; {advice}")
        return PlaceholderRange(image.start, len(is_image), None if count == len(is_image) else is_image)

    def _unless_sent(self, image: ImageSpan, key: str) -> Any:
        if not self._cache:
            return self._item(image.pixels)
        new: Any = None if self._cache.is_cached_item(key) else (self._item(image.pixels), [])
        return self._cache.get_and_update_item(new, key)[0]

    def _item(self, packed: bytes) -> Any:
        pixels = unpack_pixels(packed)
        if pixels["pixel_values"].ndim == 5:  # (1, tiles, ...), where vLLM takes the tiles alone
            pixels = {name: each[0] for name, each in pixels.items()}
        inputs = pixels | {"num_patches": torch.tensor([len(pixels["pixel_values"])])}
        fields = self._own_processor._get_mm_fields_config(inputs, {})
        unknown = first_few([name for name in pixels if name not in fields])
        require(
            not unknown, f"vLLM has no place for {unknown} of this model's images; pass --engine transformers"
        )
        return MultiModalKwargsItems.from_hf_inputs(inputs, fields)["image"][0]
