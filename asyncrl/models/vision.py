"""Runs a vision-language model's own `forward` on sequences with images, in rows or packed."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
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

_Pixels = dict[str, Tensor]


@contextmanager
def image_arguments(
    model: Any, tokens: Array, images: Sequence[ImageSpan], rows: Array, sequences: Iterable[Array]
) -> Iterator[dict[str, Tensor]]:
    """Yields the arguments for `forward`. Call it inside the block, so that each image is encoded only once.

    `rows` is the model's batch, and `sequences` are the whole sequences. Both hold indices of `tokens`.
    """
    base, token_id = model.base_model, model.config.image_token_id
    weight = model.get_output_embeddings().weight
    distinct = {image.digest: image.pixels for image in images}
    pixels = {digest: unpack_pixels(packed) for digest, packed in distinct.items()}
    is_image = np.zeros(len(tokens), bool)
    for image in images:
        is_image[image.start : image.end] = tokens[image.start : image.end] == token_id
    starting = {image.start: image.digest for image in images}
    shown = [starting[place] for place in rows[np.isin(rows, list(starting))]]
    encoded = {digest: _encode(base, pixels[digest], weight) for digest in dict.fromkeys(shown)}

    # The model finds images by their token, which may also have been sampled, or written in a prompt.
    # Such a token is hidden from the model, and put back at the input of its embedding.
    is_text = (tokens == token_id) & ~is_image
    arrays = {
        "input_ids": np.where(is_text, 0, tokens)[rows],
        "position_ids": _positions(base, tokens, images, pixels, sequences)[..., rows],
    }
    arrays |= {name: is_image[rows] for name in _TOKEN_TYPES if name in _argument_names(base.forward)}
    arguments = {name: torch.from_numpy(each).long().to(weight.device) for name, each in arrays.items()}
    features = _concatenate([encoded[digest] for digest in shown])
    with ExitStack() as undo:
        undo.enter_context(mock.patch.object(base, "get_image_features", lambda *_, **__: features))
        if is_text.any():
            hidden = torch.from_numpy(is_text[rows]).to(weight.device)
            restore = partial(_restore_text_tokens, hidden, token_id)
            undo.enter_context(model.get_input_embeddings().register_forward_pre_hook(restore))
        # Any pixels will do: they only make the model call `get_image_features`.
        yield arguments | {"pixel_values": pixels[shown[0]]["pixel_values"]}


def image_arguments_for_one(
    model: Any, tokens: Sequence[int], images: Sequence[ImageSpan]
) -> AbstractContextManager[dict[str, Tensor]]:
    """For a batch of one whole sequence."""
    places = np.arange(len(tokens))
    return image_arguments(model, np.array(tokens), images, places[None], [places])


def has_mrope(base_model: Any) -> bool:
    return hasattr(base_model, "get_rope_index")


def cast_inputs(inputs: dict[str, Tensor], like: Tensor) -> dict[str, Any]:
    """Moves a processor's tensors to the device of `like`, and gives the floating-point ones its dtype."""
    return {
        name: each.to(like.device, like.dtype if each.is_floating_point() else None)
        for name, each in inputs.items()
    }


def _argument_names(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)


def _encode(base: Any, pixels: _Pixels, like: Tensor) -> Any:
    """A tower that is trained is recomputed in the backward pass, so it holds one image's activations."""
    encode = partial(type(base).get_image_features, base, return_dict=True)
    taken = _argument_names(base.get_image_features)
    inputs = cast_inputs({name: each for name, each in pixels.items() if name in taken}, like)
    output = checkpoint(encode, use_reentrant=False, preserve_rng_state=False, **inputs)
    return _holding(output, {name: getattr(output, name) for name in _features_in(output)})


def _concatenate(outputs: list[Any]) -> Any:
    def join(name: str) -> Any:
        return tree_map(lambda *each: torch.cat(each), *(getattr(output, name) for output in outputs))

    return _holding(outputs[0], {name: join(name) for name in _features_in(outputs[0])})


def _features_in(output: Any) -> list[str]:
    return [name for name in _FEATURES if getattr(output, name, None) is not None]


def _holding(like: Any, features: dict[str, Any]) -> Any:
    """An output of the same class. In transformers 5.17, Idefics3's features are attributes and no fields."""
    output = type(like)(**{name: value for name, value in features.items() if name in like})
    for name, value in features.items():
        setattr(output, name, value)
    return output


def _restore_text_tokens(hidden: Tensor, token_id: int, _: Any, inputs: tuple[Tensor]) -> Tensor | None:
    return inputs[0].masked_fill(hidden, token_id) if inputs[0].shape == hidden.shape else None


def _positions(
    base: Any,
    tokens: Array,
    images: Sequence[ImageSpan],
    pixels: dict[str, _Pixels],
    sequences: Iterable[Array],
) -> Array:
    """Returns each token's position. M-RoPE has four: the place in the text, and time, height and width.

    In the last three, an image takes up as many positions as its longer side has tokens.
    """
    has_grid = has_mrope(base)
    steps = np.ones((4 if has_grid else 1, len(tokens)), np.int64)  # from a token's position to the next's
    inside = np.zeros_like(steps)  # from the start of the token's image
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
