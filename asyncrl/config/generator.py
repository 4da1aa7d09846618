import inspect
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from asyncrl.config.node import EdgeType, Node, Port
from asyncrl.errors import ConfigError, require
from asyncrl.types import is_valid
from asyncrl.utils.schema import COUNT, POSITIVE, Setting, Settings
from asyncrl.utils.user_code import is_async

# Engine options on which the learner's logprobs and the weight updates depend.
_RESERVED = ("model", "dtype", "generation_config", "logprobs_mode", "worker_extension_cls")
IMAGE_SETTINGS = ("images", "image_options", "fetch_images")


class Limits(Settings, frozen=True, kw_only=True):
    """For one episode. Once one is reached, or the context is full, the next turn raises LimitReached."""

    turns: Annotated[int | None, Setting("episodes", "the most turns", COUNT, "max_turns")] = None
    tokens: Annotated[
        int | None, Setting("episodes", "the most sampled tokens in all turns", COUNT, "max_episode_tokens")
    ] = None
    seconds: Annotated[
        float | None, Setting("episodes", "no turn starts after this long", POSITIVE, "max_episode_seconds")
    ] = None
    reward: Annotated[float, Setting("episodes", "if a limit ends the episode", flag="limit_reward")] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(is_valid(self.reward), f"the limits' reward must be a finite number, not {self.reward!r}")


class Generator(Node, frozen=True, eq=False):
    """Runs the episodes of each lease in `env`, which is an Env or a rollout function."""

    takes: ClassVar[EdgeType] = "leases"
    gives: ClassVar[EdgeType] = "groups"

    model: str
    env: Any = None
    replicas: Annotated[
        int | None, Setting("running", "engines (default: as many as suit the hardware)", COUNT, "generators")
    ] = None
    engine: Annotated[
        Literal["auto", "vllm", "transformers"] | Callable[..., Any],
        Setting("running", "auto is vllm on a GPU"),
    ] = "auto"
    timeout: Annotated[
        float, Setting("episodes", "seconds after which an episode fails", POSITIVE, "episode_timeout")
    ] = 1800.0
    limits: Limits = Limits()
    options: Annotated[dict[str, Any], Setting("running", "for the engine", flag="engine_options")] = {}
    template_options: Annotated[dict[str, Any], Setting("data", "for the chat template")] = {}
    max_replicas: Annotated[
        int | None,
        Setting(
            "running",
            "engines join as GPUs appear, up to this many (default: as at the start)",
            COUNT,
            "max_generators",
        ),
    ] = None
    images: Annotated[bool | None, Setting("images", "show images (default: if the rows have any)")] = None
    image_options: Annotated[dict[str, Any], Setting("images", "for the model's image processor")] = {}
    fetch_images: Annotated[bool, Setting("images", "download those that are given by a URL")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.env is not None:
            check_env(self.env)
        least, most = self.replicas or 1, self.max_replicas
        fault = f"the run starts with {least} generators, and may have at most {most}"
        require(not most or least <= most, fault)
        for name in _RESERVED:
            require(name not in self.options, f"asyncrl sets the engine option {name!r} itself")

    @property
    def weights(self) -> Port:
        return Port(self, "weights", inward=True)


class Tokenizer(Generator, frozen=True, eq=False):
    """Takes the Generator's place in supervised training."""


def check_env(env: Any) -> None:
    """An environment is an object with a `rollout`, or that function alone."""
    require(not isinstance(env, type), f"env must be an instance, not the class {env!r}")
    try:
        inspect.signature(getattr(env, "rollout", env)).bind("row", "policy")
    except TypeError:
        raise ConfigError(f"env must be, or have, `async def rollout(row, policy)`, not {env!r}") from None
    for name in ("try_out", "score_group", "aclose"):
        hook = getattr(env, name, None)
        require(hook is None or is_async(hook), f"an environment's {name} must be `async def`, not {hook!r}")
