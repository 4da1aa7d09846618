"""Computes the logprobs of a pack's targets in chunks, so that the full logits are never in memory."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from asyncrl.models.loading import ATTENTION
from asyncrl.training.attention import packed_attention, to_device
from asyncrl.training.packing import Datum, Pack, pack_for_ranks

CHUNK_LOGITS = 1 << 27  # half a GiB in fp32


class LogprobModel(nn.Module):
    """The FSDP root module. A tied head must be sharded with its embedding, so one forward runs both."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.adapter_config: Any = None

    def forward(self, pack: Pack, *, entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        weight = self.model.get_output_embeddings().weight
        arrays = (pack.tokens, pack.positions, pack.sources, pack.targets, pack.columns["temperature"])
        tokens, positions, sources, targets, temperature = (to_device(a, weight.device) for a in arrays)
        hidden = self.model.base_model(
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            attend=packed_attention(pack, weight.device, weight.dtype),
        ).last_hidden_state[0]

        size = max(1, CHUNK_LOGITS // len(weight))
        columns = (hidden.index_select(0, sources), targets.long(), temperature)
        *earlier, last = zip(*(column.split(size) for column in columns), strict=True)
        # Recompute earlier chunks in the backward pass. It needs the last chunk first, so keep that one.
        recomputed = partial(checkpoint, self._head, entropy, use_reentrant=False, preserve_rng_state=False)
        chunks = [recomputed(*chunk) for chunk in earlier]
        logprobs, entropies = zip(*chunks, self._head(entropy, *last), strict=True)
        return torch.cat(logprobs), torch.cat(entropies) if entropy else None

    def _head(
        self, entropy: bool, hidden: Tensor, targets: Tensor, temperature: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        logits = self.model.get_output_embeddings()(hidden) / temperature[:, None]  # this upcasts to fp32
        logprobs = logits.log_softmax(-1)
        chosen = logprobs.gather(1, targets[:, None])[:, 0]
        return chosen, -(logprobs.exp() * logprobs).sum(-1) if entropy else None

    @torch.no_grad()
    def verify(self) -> None:
        """Switches to packed attention. Raises NotImplementedError if that changes the model's logprobs."""
        tokens = np.array([[5, 9, 2, 7, 4, 8], [5, 9, 2, 3, 6, 1]], np.int32)
        mask = np.arange(6) >= 3
        logits = self.model(input_ids=torch.tensor(tokens), use_cache=False).logits
        plain = logits[:, :-1].float().log_softmax(-1)
        expected = plain.gather(2, torch.tensor(tokens[:, 1:, None]).long())[:, mask[1:], 0].flatten()

        refusal = f"asyncrl cannot train {type(self.model).__name__}"
        data = [Datum(row, mask, {"temperature": np.ones(3, np.float32)}) for row in tokens]
        try:
            self.model.set_attn_implementation(ATTENTION)
            packed, _ = self(pack_for_ranks(data, budget=16, ranks=1)[0][0])
        except Exception as error:
            raise NotImplementedError(f"{refusal}: {error}") from error
        if not torch.allclose(packed, expected, atol=2e-3 if self.model.dtype == torch.float32 else 0.5):
            raise NotImplementedError(f"{refusal}: its logprobs change when sequences are packed")
