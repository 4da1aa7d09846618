"""A prompt with two images, for the checks at the start."""

from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from asyncrl.errors import ConfigError, one_line, require
from asyncrl.models.image_marks import encode_marked, find_spans, make_mark
from asyncrl.models.image_processor import ImageProcessor
from asyncrl.models.vision import cast_inputs, image_arguments_for_one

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
        marked = encode_marked(text, partial(tokenizer.encode, add_special_tokens=False), processor.syntax)
        self.tokens, self.images = find_spans(marked, shown, processor.syntax)

    @torch.no_grad()
    def require_same_logits(self, model: Any) -> None:
        """Raises ConfigError unless the logits are those of a plain `forward` on the processor's output."""
        weight, placeholder = model.get_output_embeddings().weight, self._processor.syntax.placeholder
        forward = partial(model, use_cache=False, logits_to_keep=_LAST)
        fault = f"{type(model).__name__} cannot be shown images"
        try:
            inputs = self._processor.inputs(_TEXT.format(placeholder, placeholder), self._pictures)
            expected = forward(**cast_inputs(inputs, weight)).logits.float()
            with image_arguments_for_one(model, self.tokens, self.images) as arguments:
                logits = forward(**arguments).logits.float()
        except Exception as error:  # model code may raise anything
            raise ConfigError(f"{fault}: {one_line(error)}") from error
        tokens = tuple(inputs["input_ids"][0].tolist())
        require(tokens == self.tokens, f"{fault}: their tokens change when they are processed one by one")
        is_same = (logits - expected).norm() / expected.norm() < TOLERANCE[weight.dtype]
        require(is_same, f"{fault}: its logits change when they are processed one by one")
