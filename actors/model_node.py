"""The `Model` node. Users' code calls its methods, so it is not in `config` with the other nodes."""

import random
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from msgspec import structs

from asyncrl.config.generator import Generator
from asyncrl.config.node import Node, require_gpus
from asyncrl.errors import require, require_choice, require_count
from asyncrl.types import Array, ImageSpan, Sampling

if TYPE_CHECKING:
    from asyncrl.models.chat import Messages
    from asyncrl.rollout.conversation import Reply

Key = tuple[str, str]
Caller = Callable[..., Awaitable[Any]]  # takes the name of a method of ModelActor, and its arguments

_callers: ContextVar[Mapping[Key, Caller]] = ContextVar("callers")


class Model(Node, frozen=True, eq=False):
    """Serves a model that is not trained. It has no edges: environments, rewards and stages call it.

    `gpus` is for each replica: a fraction of one GPU, or whole GPUs for tensor parallelism.
    """

    model: str
    replicas: int = 1
    gpus: float | None = None
    sampling: Sampling = Sampling()
    engine: Literal["auto", "vllm", "transformers"] | Callable[..., Any] = "auto"
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    options: dict[str, Any] = {}
    template_options: dict[str, Any] = {}
    name: str | None = None
    images: bool = False
    image_options: dict[str, Any] = {}

    def __post_init__(self) -> None:
        require(isinstance(self.model, str), f"a Model takes a hub name or a folder, not {self.model!r:.60}")
        require_count(1, replicas=self.replicas)
        require_gpus(self.gpus)
        require_choice(("auto", "bfloat16", "float32"), dtype=self.dtype)
        require(isinstance(self.sampling, Sampling), f"sampling must be a Sampling, not {self.sampling!r}")
        require("tensor_parallel_size" not in self.options, "a Model's tensor parallelism follows its gpus")
        self._as_generator()

    @property
    def label(self) -> str:
        return self.name or Path(self.model).name

    async def chat(
        self,
        messages: "str | Messages",
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        max_new_tokens: int | None = None,
        stop: Sequence[str] | None = None,
        template_options: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> "Reply":
        """As `Policy.chat`, but nothing is recorded or trained on. By default the seed is random."""
        sampling = self.sampling
        if max_new_tokens is not None:
            sampling = structs.replace(sampling, max_new_tokens=max_new_tokens)
        seed = random.SystemRandom().getrandbits(63) if seed is None else seed
        options = {"tools": tools, "stop": stop, "template_options": template_options}
        reply: Reply = await self._call("chat", messages, sampling, seed, options)
        return reply

    async def score(self, tokens: Sequence[int] | Array, images: Sequence[ImageSpan] = ()) -> Array:
        """Returns this model's logprob of each of the policy's tokens, with 0 for the first."""
        logprobs: Array = await self._call("score", [*map(int, tokens)], images)
        return logprobs.copy()  # Ray's arrays are read-only

    @property
    def _key(self) -> Key:
        """The same in each copy of this node that is sent to an actor."""
        return self.label, self.model

    def _as_generator(self) -> Generator:
        """The settings that an engine is built from."""
        options = {name: getattr(self, name) for name in ("options", "template_options", "image_options")}
        return Generator(self.model, engine=self.engine, images=self.images or None, **options)

    async def _call(self, method: str, *arguments: Any) -> Any:
        if (callers := _callers.get(None)) is None:
            where = "a running pipeline's environments, stages and rewards that are `async def`"
            raise RuntimeError(f"the Model {self.label} can be called only from {where}")
        if self._key not in callers:
            raise RuntimeError(f"the Model {self.label} is not in the pipeline; add it with graph.add")
        return await callers[self._key](method, *arguments)


@contextmanager
def calls_go_to(callers: Mapping[Key, Caller]) -> Iterator[None]:
    """Sends the calls of each `Model` to its caller, also in the tasks that are started inside."""
    before = _callers.set(callers)
    try:
        yield
    finally:
        _callers.reset(before)
