"""Computes the logprobs of a pack's targets, on the fast path or on the plain one."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from asyncrl.models import delta_net
from asyncrl.models.experts import RouterReplay
from asyncrl.models.fast_path import ATTENTION, finish_logits
from asyncrl.models.loading import set_text_attention, text_parameters, text_setting
from asyncrl.models.vision import image_arguments
from asyncrl.training.attention import MaskedAttention, has_flash, to_device
from asyncrl.training.packing import Pack, as_rows
from asyncrl.training.recurrence import PackedRecurrence
from asyncrl.training.tree_attention import TreeAttention

CHUNK_LOGITS = 1 << 27  # half a GiB in fp32

_Head = Callable[[Tensor], Tensor]
_Score = Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor | None]]


class LogprobModel(nn.Module):
    """The FSDP root module. A tied head must be sharded with its embedding, so one forward runs both."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.fast = False
        self._own_attention = model.config.get_text_config()._attn_implementation
        self._replay = RouterReplay(model)
        self._can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._score: _Score = _score
        self._chunk_factor = 1
        self._keeps_logits = False
        text, named = text_parameters(model), model.named_parameters()
        self._trained_tower = [name for name, each in named if each.requires_grad and name not in text]
        self._conv_width = 0
        for layer in delta_net.delta_net_layers(model):
            delta_net.accept_packs(layer)
            self._conv_width = layer.conv_kernel_size

    def take_path(self, *, fast: bool) -> None:
        if fast != self.fast:
            set_text_attention(self.model, ATTENTION if fast else self._own_attention)
        self.fast = fast

    def fuse_scoring(self, *, keep_logits: bool) -> None:
        """Fused, scoring keeps no fp32 copies of the logits, so larger chunks take the same memory."""
        if self.model.get_output_embeddings().weight.is_cuda:
            from asyncrl.training.fused_logprobs import score  # only a GPU build of torch brings Triton

            self._score, self._chunk_factor, self._keeps_logits = score, 3, keep_logits

    def forward(
        self, pack: Pack, *, entropy: bool = False, replay: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        weight = self.model.get_output_embeddings().weight
        experts = pack.experts if replay else None
        self._replay.chosen = None if experts is None else to_device(experts, weight.device)
        states, head = self._packed(pack, weight) if self.fast else self._plain(pack, weight.device)

        def score(chunk: Tensor, targets: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor | None]:
            return self._score(head(chunk), targets, temperature, entropy)

        size = max(1, self._chunk_factor * CHUNK_LOGITS // len(weight))
        targets = to_device(pack.targets, weight.device).long()
        columns = states, targets, to_device(pack.columns["temperature"], weight.device)
        *earlier, last = zip(*(column.split(size) for column in columns), strict=True)
        # Recompute earlier chunks in the backward pass. It needs the last chunk first, so keep that one.
        recomputed = partial(checkpoint, score, use_reentrant=False, preserve_rng_state=False)
        chunks = [(score if self._keeps_logits else recomputed)(*chunk) for chunk in earlier]
        logprobs, entropies = zip(*chunks, score(*last), strict=True)
        return self._add_tower_to_graph(torch.cat(logprobs)), torch.cat(entropies) if entropy else None

    def _add_tower_to_graph(self, logprobs: Tensor) -> Tensor:
        """Ranks must reduce the gradients of the same weights, also where a pack has no image."""
        for name in self._trained_tower:
            logprobs = logprobs + 0 * self.model.get_parameter(name).flatten()[0]
        return logprobs

    def _packed(self, pack: Pack, like: Tensor) -> tuple[Tensor, _Head]:
        """Returns each target's hidden state and the head, so that the full logits are never in memory."""
        device, model = like.device, self.model
        mixers: dict[str, Any] = {
            "attend": TreeAttention(pack, device, text_setting(model.config, "sliding_window"))
            if has_flash(device, like.dtype)
            else MaskedAttention(pack, device)
        }
        if self._conv_width:
            mixers["recurrence"] = PackedRecurrence(pack, self._conv_width, device)
        forward = partial(model.base_model, use_cache=False, **mixers)
        if pack.images:
            row = np.arange(len(pack.tokens))[None]
            with image_arguments(model, pack.tokens, pack.images, row, pack.sequences()) as arguments:
                output = forward(**arguments)
        else:
            tokens, positions = to_device(pack.tokens, device), to_device(pack.positions, device)
            output = forward(input_ids=tokens[None], position_ids=positions[None])
        hidden = output.last_hidden_state[0].index_select(0, to_device(pack.sources, device))
        return hidden, lambda chunk: finish_logits(model.config, model.get_output_embeddings()(chunk))

    def _plain(self, pack: Pack, device: torch.device) -> tuple[Tensor, _Head]:
        """Returns each target's logits. Padding needs no mask, since it comes after a row's tokens."""
        rows, row_of_target = as_rows(pack)
        if self._replay.chosen is not None:
            self._replay.chosen = self._replay.chosen[to_device(rows.ravel(), device)]
        from_end = pack.positions[pack.sources] - rows.shape[1]
        needed = {"logits_to_keep": int(-from_end.min())} if self._can_skip_logits else {}
        if pack.images:
            with image_arguments(self.model, pack.tokens, pack.images, rows, pack.sequences()) as arguments:
                logits = self.model(**arguments, use_cache=False, **needed).logits
        else:
            tokens = to_device(pack.tokens[rows], device).long()
            logits = self.model(input_ids=tokens, use_cache=False, **needed).logits
        places = (row_of_target + 1) * logits.shape[1] + from_end
        return logits.flatten(0, 1).index_select(0, to_device(places, device)), lambda chunk: chunk


def _score(
    logits: Tensor, targets: Tensor, temperature: Tensor, entropy: bool
) -> tuple[Tensor, Tensor | None]:
    logprobs = (logits / temperature[:, None]).log_softmax(-1)  # the division upcasts to fp32
    chosen = logprobs.gather(1, targets[:, None])[:, 0]
    return chosen, -(logprobs.exp() * logprobs).sum(-1) if entropy else None
