"""A language model that gives the logprobs of a pack's targets, and never holds all of their logits."""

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
    """FSDP's root. A tied head cannot be sharded apart from its embedding, so one forward covers both."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.adapter_config: Any = None

    def forward(self, pack: Pack, *, entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        weight = self.model.get_output_embeddings().weight
        tokens, positions, sources, targets, temperature = (
            to_device(array, weight.device)
            for array in (
                pack.tokens,
                pack.positions,
                pack.sources,
                pack.targets,
                pack.columns["temperature"],
            )
        )
        hidden = self.model.base_model(
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            attend=packed_attention(pack, weight.device, weight.dtype),
        ).last_hidden_state[0]

        size = max(1, CHUNK_LOGITS // len(weight))
        columns = (hidden.index_select(0, sources), targets.long(), temperature)
        *earlier, last = zip(*(column.split(size) for column in columns), strict=True)
        # Earlier chunks are computed again in the backward pass; the last is the first that it needs.
        chunks = [
            checkpoint(self._head, entropy, *chunk, use_reentrant=False, preserve_rng_state=False)
            for chunk in earlier
        ]
        logprobs, entropies = zip(*chunks, self._head(entropy, *last), strict=True)
        return torch.cat(logprobs), torch.cat(entropies) if entropy else None

    def _head(
        self, entropy: bool, hidden: Tensor, targets: Tensor, temperature: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        logits = self.model.get_output_embeddings()(hidden) / temperature[:, None]  # which makes them fp32
        logprobs = logits.log_softmax(-1)
        chosen = logprobs.gather(1, targets[:, None])[:, 0]
        return chosen, -(logprobs.exp() * logprobs).sum(-1) if entropy else None

    @torch.no_grad()
    def verify(self) -> None:
        """Switch the model to packed attention, and refuse it if that changes what it computes."""
        tokens = np.array([[5, 9, 2, 7, 4, 8], [5, 9, 2, 3, 6, 1]], np.int32)
        mask = np.arange(6) >= 3
        plain = (
            self.model(input_ids=torch.tensor(tokens), use_cache=False).logits[:, :-1].float().log_softmax(-1)
        )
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
