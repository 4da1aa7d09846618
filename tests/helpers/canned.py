"""An engine with a real tokenizer and chat template, and no model."""

from asyncrl import Policy, Sampling
from asyncrl.engines import Sample
from asyncrl.models.chat import Chat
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


def conversation(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
