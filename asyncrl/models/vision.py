"""Runs a vision-language model's own `forward` on sequences with images, in rows or packed."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from asyncrl.models.image_processor import unpack_pixels
from asyncrl.types import Array, ImageSpan

_FEATURES = ("pooler_output", "deepstack_features")  # what a language model takes from its tower
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # by family

Pixels = dict[str, Tensor]


@contextmanager
def showing(
    model: Any, tokens: Array, images: Sequence[ImageSpan], rows: Array, sequences: Iterable[Array]
) -> Iterator[dict[str, Tensor]]:
    """Gives the arguments for `forward`. Meanwhile the tower encodes each distinct image only once.

    `rows` and each of `sequences` hold indices of `tokens`: as the model gets them, and as they were sampled.
    """
    base, token_id, weight = (
        model.base_model,
        model.config.image_token_id,
        model.get_output_embeddings().weight,
    )
    pixels = {digest: unpack_pixels(data) for digest, data in {e.digest: e.pixels for e in images}.items()}
    is_image = np.zeros(len(tokens), bool)
    for image in images:
        is_image[image.start : image.end] = tokens[image.start : image.end] == token_id
    starting = {image.start: image.digest for image in images}
    shown = [starting[place] for place in rows[np.isin(rows, list(starting))]]
    encoded = {digest: _encode(base, pixels[digest], weight) for digest in dict.fromkeys(shown)}

    # The model finds images by their token, which may also have been sampled, or written in a prompt.
    is_text = (tokens == token_id) & ~is_image
    arrays = {
        "input_ids": np.where(is_text, 0, tokens)[rows],
        "position_ids": _positions(base, tokens, images, pixels, sequences)[..., rows],
    }
    arrays |= {name: is_image[rows] for name in _TOKEN_TYPES if name in _parameters(base.forward)}
    arguments = {name: torch.from_numpy(each).long().to(weight.device) for name, each in arrays.items()}
    features = _joined([encoded[digest] for digest in shown])
    with ExitStack() as undo:
        undo.enter_context(mock.patch.object(base, "get_image_features", lambda *_, **__: features))
        if is_text.any():
            restore = partial(_restore, torch.from_numpy(is_text[rows]).to(weight.device), token_id)
            undo.enter_context(model.get_input_embeddings().register_forward_pre_hook(restore))
        yield arguments | {"pixel_values": pixels[shown[0]]["pixel_values"]}  # only to have it ask the tower


def showing_one(model: Any, tokens: Sequence[int], images: Sequence[ImageSpan]) -> Any:
    places = np.arange(len(tokens))
    return showing(model, np.array(tokens), images, places[None], [places])


def _parameters(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)


def _encode(base: Any, pixels: Pixels, like: Tensor) -> Any:
    """A tower that is trained is recomputed in the backward pass, so it holds one image's activations."""
    encode = partial(type(base).get_image_features, base, return_dict=True)
    inputs: dict[str, Any] = {
        name: each.to(like.device, like.dtype if each.is_floating_point() else None)
        for name, each in pixels.items()
        if name in _parameters(base.get_image_features)
    }
    output = checkpoint(encode, use_reentrant=False, preserve_rng_state=False, **inputs)
    return type(output)(**{name: output[name] for name in _FEATURES if name in output})


def _joined(outputs: list[Any]) -> Any:
    def join(name: str) -> Any:
        return tree_map(lambda *each: torch.cat(each), *(output[name] for output in outputs))

    return type(outputs[0])(**{name: join(name) for name in outputs[0]})


def _restore(is_text: Tensor, token_id: int, _embedding: Any, inputs: tuple[Tensor]) -> tuple[Tensor] | None:
    return (inputs[0].masked_fill(is_text, token_id),) if inputs[0].shape == is_text.shape else None


def _positions(
    base: Any,
    tokens: Array,
    images: Sequence[ImageSpan],
    pixels: dict[str, Pixels],
    sequences: Iterable[Array],
) -> Array:
    """With M-RoPE there are four rows: the place in the text, and then time, height and width.

    An image then takes up as many positions as its longer side has tokens.
    """
    has_grid = hasattr(base, "get_rope_index")
    steps, inside = np.ones((1 + 3 * has_grid, len(tokens)), np.int64), np.zeros((4, len(tokens)), np.int64)
    for image in images if has_grid else ():
        own = torch.tensor(tokens[None, image.start : image.end], dtype=torch.long)
        types, grid = (own == base.config.image_token_id).int(), pixels[image.digest]["image_grid_thw"]
        places = base.get_rope_index(own, mm_token_type_ids=types, image_grid_thw=grid)[0][:, 0].numpy()
        inside[1:, image.start : image.end] = places
        steps[1:, image.start : image.end] = 0
        steps[1:, image.end - 1] = places.max() + 1
    positions = np.zeros_like(steps)
    for sequence in sequences:
        positions[:, sequence] = steps[:, sequence].cumsum(1) - steps[:, sequence]
    return positions + inside if has_grid else positions[0]
