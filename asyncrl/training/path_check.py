"""Decides whether the learner may take the fast path, by running both paths on the sharded model.

In bf16, rounding adds up over the layers until it hides a wrong one. So each layer that mixes tokens is
compared alone, on the plain path's input, and the other checks are exact in any dtype.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from asyncrl.errors import one_line, require
from asyncrl.models import delta_net, fast_path, loading
from asyncrl.models.vision_check import TrialPrompt
from asyncrl.training import recurrence
from asyncrl.training.attention import FLASH_HEAD_SIZE, has_flash, to_device
from asyncrl.training.logprobs import LogprobModel
from asyncrl.training.packing import Datum, Pack, as_rows, pack_for_ranks
from asyncrl.types import ImageSpan

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.05}  # of a layer's output, relative; and in nats
_USUAL_LENGTH = 160  # more than two chunks of a recurrent kernel
_LONGEST_WINDOW = 1024  # for longer ones, it is only checked that attention is told of them


def known_obstacle(model: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    if delta_net.delta_net_layers(model):
        missing = recurrence.missing_kernel(device, dtype)
        return missing or fast_path.known_obstacle(model, [delta_net.LAYER_TYPE])
    widest = max((getattr(layer, "head_dim", 0) for layer in _mixers(model)), default=0)
    too_wide = has_flash(device, dtype) and widest > FLASH_HEAD_SIZE
    return "its heads are too wide for flash attention" if too_wide else fast_path.known_obstacle(model)


def find_disagreement(wrapper: LogprobModel, dtype: torch.dtype, trial: TrialPrompt | None) -> str | None:
    """Leaves the model on the fast path. If it returns a reason, FSDP's state may be broken.

    Every rank takes rank 0's result of each comparison, so that all go on to the same collectives.
    """
    if (why := _from_rank_0(_disagreement(wrapper, dtype, _trial_pack(wrapper.model)))) or not trial:
        return why
    wrapper.take_path(fast=False)
    why = _from_rank_0(_disagreement(wrapper, dtype, _pack_with_images(trial)))
    return why and f"with images, {why}"


@torch.no_grad()
def require_takes_images(wrapper: LogprobModel, trial: TrialPrompt) -> None:
    """The comparison runs inside the wrapper's forward pass, where FSDP has gathered the weights."""
    with wrapper.register_forward_pre_hook(lambda *_: trial.require_same_logits(wrapper.model)):
        wrapper(_pack_of([_datum([10, 11], [12])]))


def require_causal(wrapper: LogprobModel) -> None:
    """On the plain path, no logprob may depend on a later token."""
    _, reached = _run_backward(wrapper, _pack_of([_datum([10], range(11, 26))]), slice(0, 8))
    fault = f"{type(wrapper.model).__name__} is not a causal language model"
    require(not reached[8:15].any(), f"{fault}: with this config, its logits depend on later tokens")


def _disagreement(wrapper: LogprobModel, dtype: torch.dtype, pack: Pack) -> str | None:
    last = int(pack.sources[pack.boundaries[1:] - 1].argmax())  # the sequence that follows all others
    try:
        expected, outputs = _run_plain(wrapper, pack)
        if not _same_head(wrapper):
            return "it changes its logits after the LM head"
        wrapper.take_path(fast=True)
        with _replacing(outputs, pack) as errors:
            logprobs, reached = _run_backward(wrapper, pack, slice(*pack.boundaries[last : last + 2]))
    except Exception as error:  # model code may raise anything
        return str(error) if isinstance(error, NotImplementedError) else f"packing raised {one_line(error)}"
    if not set(np.flatnonzero(reached)) <= set(as_rows(pack)[0][last]):
        return "packed sequences would see each other"
    gaps = [*errors, (logprobs - expected).abs().mean()]
    is_same = all(gap < TOLERANCE[dtype] for gap in gaps)
    return None if is_same else "its outputs change when sequences are packed"


def _from_rank_0(why: str | None) -> str | None:
    values = [why]
    if dist.get_world_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def _trial_pack(model: Any) -> Pack:
    """Two prompts, with two sequences each."""
    window = loading.text_setting(model.config, "sliding_window") or 0
    length = max(_USUAL_LENGTH, window + 64 if window <= _LONGEST_WINDOW else 0)
    length = min(length, loading.context_length(model.config) or length)
    rng, data = np.random.default_rng(0), []
    vocabulary = min(model.get_input_embeddings().num_embeddings, 1000)  # image tokens come later
    for prompt_length, lengths in ((length // 2 - 9, (length // 2, length)), (5, (9, 24))):
        prompt = rng.integers(vocabulary // 10, vocabulary // 2, prompt_length)
        for total in lengths:
            rest = rng.integers(vocabulary // 10, vocabulary // 2, total - prompt_length)
            data.append(_datum(prompt, rest))
    return _pack_of(data)


def _pack_with_images(trial: TrialPrompt) -> Pack:
    """One sequence without images, and two that share a prompt with images."""
    shared = [_datum(trial.tokens, reply, trial.images) for reply in (range(20, 28), range(30, 36))]
    return _pack_of([_datum([10, 11], [12, 13]), *shared])


def _datum(prompt: Any, reply: Any, images: tuple[ImageSpan, ...] = ()) -> Datum:
    tokens, columns = np.array([*prompt, *reply], np.int32), {"temperature": np.ones(len(reply), np.float32)}
    return Datum(tokens, np.arange(len(tokens)) >= len(prompt), columns, images=images)


def _pack_of(data: list[Datum]) -> Pack:
    return pack_for_ranks(data, sum(len(each.tokens) for each in data), ranks=1)[0][0]


def _mixers(model: Any) -> list[nn.Module]:
    """Returns the layers that mix tokens."""
    return loading.attention_layers(model) + delta_net.delta_net_layers(model)


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output


@torch.no_grad()
def _run_plain(wrapper: LogprobModel, pack: Pack) -> tuple[Tensor, dict[nn.Module, list[Tensor]]]:
    outputs = defaultdict(list)

    def record(layer: nn.Module, _: Any, output: Any) -> None:
        outputs[layer].append(_first(output).flatten(0, 1).clone())

    with ExitStack() as hooks:
        for layer in _mixers(wrapper.model):
            hooks.enter_context(layer.register_forward_hook(record))
        return wrapper(pack)[0], outputs


@contextmanager
def _replacing(outputs: dict[nn.Module, list[Tensor]], pack: Pack) -> Iterator[list[Tensor]]:
    """Gives each layer's error, and passes the plain path's output on in place of the layer's own."""
    errors, places = [], np.unique(as_rows(pack)[0], return_index=True)[1]

    def replace(layer: nn.Module, _: Any, output: Any) -> Any:
        own = _first(output)
        expected = outputs[layer].pop(0)[to_device(places, own.device)].view_as(own)
        sizes = expected.float().norm(dim=-1)
        error = (own.detach().float() - expected).norm(dim=-1) / sizes.clamp(min=sizes.median() + 1e-12)
        errors.append(error.quantile(0.98))  # not the maximum: rounding may send a token to another expert
        replaced = expected + (own - own.detach())
        return (replaced, *output[1:]) if isinstance(output, tuple) else replaced

    with ExitStack() as hooks:
        for layer in outputs:
            hooks.enter_context(layer.register_forward_hook(replace))
        yield errors


@torch.no_grad()
def _same_head(wrapper: LogprobModel) -> bool:
    """Feeds large logits to what follows the head, since a soft cap leaves small ones alone."""
    model, seen = wrapper.model, []

    def enlarge(_layer: nn.Module, _: Any, output: Tensor) -> Tensor:
        logits = torch.linspace(-200, 200, output.shape[-1]).to(output)
        seen.append(fast_path.finish_logits(model.config, logits))
        return logits.expand_as(output).clone()

    with (
        model.get_output_embeddings().register_forward_hook(enlarge),
        model.register_forward_hook(lambda _model, _, output: seen.append(output.logits[0, 0])),
    ):
        wrapper(_pack_of([_datum([10], [11, 12])]))
    return bool(torch.isclose(seen[0].float(), seen[1].float(), rtol=1e-2).all())


def _run_backward(wrapper: LogprobModel, pack: Pack, targets: slice) -> tuple[Tensor, Any]:
    """Returns the logprobs, and for each token whether those of `targets` have a gradient there."""
    zeros: list[Tensor] = []

    def add_zeros(_layer: nn.Module, _: Any, output: Tensor) -> Tensor:
        zeros.append(torch.zeros_like(output, requires_grad=True))
        return output + zeros[-1]

    with wrapper.model.get_input_embeddings().register_forward_hook(add_zeros):
        logprobs, _ = wrapper(pack)
    logprobs[targets].sum().backward()
    wrapper.zero_grad()
    gradient: Any = zeros[0].grad
    return logprobs.detach(), gradient.ne(0).any(-1).flatten().cpu().numpy()
