"""An engine with a real tokenizer and chat template, and no model."""

import asyncio
from contextlib import asynccontextmanager

from asyncrl import Policy, Sampling
from asyncrl.engines import Sample
from asyncrl.models.chat import Chat
from asyncrl.rollout.endpoint import Endpoints
from tests.helpers.tiny_models import TEMPLATE, make_tokenizer


class CannedEngine:
    """An engine that says what it is told to, each turn at the next version."""

    context_length, vocab_size = 64, 320

    def __init__(self, *turns, template=TEMPLATE, special=(), **template_options):
        self.chat = Chat(make_tokenizer(template, special), template_options)
        self.turns, self.requests = list(turns), []
        self.policy = Policy(self, Sampling(max_new_tokens=16), seed=0)

    async def sample(self, request):
        tokens = self.turns.pop(0)
        self.requests.append(request)
        finish = "length" if len(tokens) == request.sampling.max_new_tokens else "stop"
        return Sample(tokens, [-0.5] * len(tokens), ((len(self.requests), len(tokens)),), finish)


@asynccontextmanager
async def serving(*texts, template=TEMPLATE, end="</s>"):
    """An engine that says these texts, each with the `end` token, and whose policy has an endpoint."""
    engine, endpoints = CannedEngine(), Endpoints()
    tokenizer = make_tokenizer(template, [end])
    engine.chat = Chat(tokenizer, {}, [tokenizer.convert_tokens_to_ids(end)])
    engine.turns, engine.context_length = [list(engine.chat.encode(text + end)) for text in texts], 9000
    engine.policy = Policy(engine, Sampling(max_new_tokens=999), seed=0, serve=endpoints.url)
    endpoints.begin(engine.policy)
    server = asyncio.create_task(endpoints.run())
    try:
        yield engine
    finally:
        endpoints.end(engine.policy)
        server.cancel()
        await asyncio.wait([server])


def conversation(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
