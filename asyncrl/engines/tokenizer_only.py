"""Replaces the engine in supervised training. It has the model's tokenizer, and no weights."""

import asyncio

from asyncrl.engines import UNLIMITED, EngineSettings
from asyncrl.models.chat import Chat, load_tokenizer
from asyncrl.weights import Weights


class TokenizerOnly:
    supports_lora = True
    workers = 0

    def __init__(self, settings: EngineSettings) -> None:
        from asyncrl.models import loading  # the driver imports this file, and must not import torch
        from asyncrl.models.image_processor import processor_for

        spec = settings.spec
        tokenizer = load_tokenizer(settings.stored_adapter or spec.model, spec.options)
        self.chat = Chat(tokenizer, images=processor_for(spec, settings.stored_adapter))
        config = loading.read_config(spec.model, spec.options)
        self.context_length = loading.context_length(config) or UNLIMITED
        self.version = 0

    async def run(self) -> None:
        await asyncio.Future()

    async def load_weights(self, weights: Weights) -> float:
        """Only the version counts, since leases and evaluations follow it."""
        self.version = weights.version
        return 0.0

    def close(self) -> None:
        pass
