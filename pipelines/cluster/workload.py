"""What the memory estimates assume of a run's batches."""

from typing import Self

from msgspec import Struct

from asyncrl.actors import Buffer, Generator
from asyncrl.config.generator import Tokenizer

USUAL_PROMPT = 512  # tokens
LONG_CONVERSATION = 8192  # of a row in supervised training


class BatchShape(Struct, frozen=True):
    groups: int = 64
    prompt: int = USUAL_PROMPT
    completion: int = 512  # at most

    @classmethod
    def of(cls, generator: Generator, buffer: Buffer) -> Self:
        completion = generator.limits.tokens or buffer.sampling.max_new_tokens
        prompt = buffer.max_prompt_tokens or (
            LONG_CONVERSATION if isinstance(generator, Tokenizer) else USUAL_PROMPT
        )
        return cls(buffer.groups_per_step, prompt, completion)

    @property
    def longest(self) -> int:
        return self.prompt + self.completion
