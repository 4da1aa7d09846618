from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from asyncrl.config.node import EdgeType, Node, require_gpus
from asyncrl.errors import require, require_count, require_positive


class Map(Node, frozen=True, eq=False):
    """Applies `function` to each group. It returns the group to pass on, or None to filter it out.

    It may be async. A class, or a `partial` of one, is built once inside each replica, and then called.
    """

    takes: ClassVar[EdgeType] = "groups"
    gives: ClassVar[EdgeType] = "groups"

    function: Callable[..., Any]
    concurrency: int = 16
    replicas: int = 1
    retries: int = 0
    rate_limit: float | None = None
    timeout: float = 600.0
    gpus: float = 0
    name: str | None = None

    def __post_init__(self) -> None:
        require(callable(self.function), f"a stage must be a function or a class, not {self.function!r}")
        require_count(1, concurrency=self.concurrency, replicas=self.replicas)
        require_count(0, retries=self.retries)
        require_gpus(self.gpus)
        require_positive(rate_limit=self.rate_limit, timeout=self.timeout)

    @property
    def label(self) -> str:
        return self.name or str(getattr(unwrapped(self.function), "__name__", super().label))


class Filter(Map, frozen=True, eq=False):
    """Keeps the groups for which `function` is true. Evaluation groups always pass."""


def unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.func if isinstance(function, partial) else function
