"""A prompt with two images, for the checks at the start."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from asyncrl.errors import ConfigError, one_line, require
from asyncrl.models.image_marks import encode_marked, find_spans, make_mark
from asyncrl.models.image_processor import ImageProcessor
from asyncrl.models.vision import showing_one
from asyncrl.types import ImageSpan

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.05}  # of the logits, relative
_SHAPES = ((64, 256, 3), (160, 48, 3))  # narrow, since some processors cut a square into many tiles
_TEXT = "One: {} and two: {} differ in this way:"
_LAST = 4  # tokens that are compared


class TrialPrompt:
    def __init__(self, processor: ImageProcessor) -> None:
        rng, tokenizer = np.random.default_rng(0), processor.processor.tokenizer
        self._pictures = [Image.fromarray(rng.integers(0, 256, shape, np.uint8)) for shape in _SHAPES]
        self._processor = processor
        shown = {-n: processor(each, f"trial {n}") for n, each in enumerate(self._pictures, 1)}
        text = _TEXT.format(*(make_mark(number, each.expansion) for number, each in shown.items()))
        marked = encode_marked(
            text, lambda t: tokenizer.encode(t, add_special_tokens=False), processor.syntax
        )
        self.tokens: tuple[int, ...]
        self.images: tuple[ImageSpan, ...]
        self.tokens, self.images = find_spans(marked, shown, processor.syntax)

    @torch.no_grad()
    def require_same_logits(self, model: Any) -> None:
        """Compares with the model's `forward` on all that its processor gives."""
        weight, placeholder = model.get_output_embeddings().weight, self._processor.syntax.placeholder
        fault = f"{type(model).__name__} cannot be shown images"
        try:
            inputs = self._processor.inputs(_TEXT.format(placeholder, placeholder), self._pictures)
            inputs = {
                name: each.to(weight.device, weight.dtype if each.is_floating_point() else None)
                for name, each in inputs.items()
            }
            expected = model(**inputs, use_cache=False, logits_to_keep=_LAST).logits.float()
            with showing_one(model, self.tokens, self.images) as arguments:
                logits = model(**arguments, use_cache=False, logits_to_keep=_LAST).logits.float()
        except Exception as error:  # model code may raise anything
            raise ConfigError(f"{fault}: {one_line(error)}") from error
        require(
            tuple(inputs["input_ids"][0].tolist()) == self.tokens,
            f"{fault}: their tokens depend on each other",
        )
        is_same = (logits - expected).norm() / expected.norm() < TOLERANCE[weight.dtype]
        require(is_same, f"{fault}: its logits change when they are processed one by one")
