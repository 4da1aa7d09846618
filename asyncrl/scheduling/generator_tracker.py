"""What the buffer knows of each generator: its version, and how many of the leases it may hold."""

import math
from collections.abc import Iterator

from msgspec import Struct

from asyncrl.scheduling.evaluation import Evaluator
from asyncrl.types import Lease


class _Generator(Struct):
    joined_at: int  # the version that it must hold before it is given anything
    version: int = -1  # until it announces one
    episodes: int = 0  # leased to it, and not yet back
    cancelled: list[int] = []  # lease ids, which it has not been told yet
    behind_since: float | None = None  # when a newer version became due

    @property
    def has_weights(self) -> bool:
        return self.version >= self.joined_at

    def has_room(self, groups: int, group_size: int, sharers: int) -> bool:
        return self.episodes < group_size * math.ceil(groups / sharers)


class GeneratorTracker:
    """A collection of the live generators' numbers. `newest` is always the learner's version."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._generators: dict[int, _Generator] = {}
        self._catching_up: set[int] = set()  # late joiners, which have no share until they have weights

    def __len__(self) -> int:
        return len(self._generators)

    def __iter__(self) -> Iterator[int]:
        return iter(self._generators)

    def __contains__(self, generator: object) -> bool:
        return generator in self._generators

    @property
    def not_evaluating(self) -> int:
        return len(self) - len(self._evaluator.pins.generators)

    def join(self, generator: int, newest: int) -> None:
        if any(each.has_weights for each in self._generators.values()):
            self._catching_up.add(generator)
        self._generators[generator] = _Generator(newest)

    def retire(self, generator: int) -> None:
        self._generators.pop(generator, None)
        self._catching_up.discard(generator)

    def version(self, generator: int) -> int:
        return self._generators[generator].version

    def announce(self, generator: int, version: int, newest: int, now: float) -> float | None:
        """Returns how long the generator had been behind, if it was."""
        state = self._generators[generator]
        state.version = max(state.version, version)
        if state.has_weights:
            self._catching_up.discard(generator)
        if (since := state.behind_since) is None:
            return None
        state.behind_since = now if self._is_behind(generator, newest) else None
        return now - since

    def end_step(self, newest: int, now: float) -> None:
        for generator, state in self._generators.items():
            if state.behind_since is None and self._is_behind(generator, newest):
                state.behind_since = now

    def count_behind(self, newest: int) -> int:
        return sum(self._is_behind(generator, newest) for generator in self)

    def has_room_to_train(self, generator: int, groups: int, group_size: int) -> bool:
        """Whether it holds less than an equal share of `groups`, among those that sample for training."""
        state = self._generators[generator]
        sharers = self.not_evaluating - len(self._catching_up - self._evaluator.pins.generators)
        return state.has_weights and state.has_room(groups, group_size, sharers)

    def has_room_to_evaluate(self, generator: int, groups: int, group_size: int) -> bool:
        return self._generators[generator].has_room(groups, group_size, len(self))

    def lease(self, generator: int, lease: Lease) -> None:
        self._generators[generator].episodes += lease.group_size

    def end_lease(self, generator: int, lease: Lease, *, cancel: bool = False) -> None:
        state = self._generators[generator]
        state.episodes -= lease.group_size
        if cancel:
            state.cancelled.append(lease.id)

    def take_cancelled(self, generator: int) -> list[int]:
        state = self._generators[generator]
        cancelled, state.cancelled = state.cancelled, []
        return cancelled

    def _is_behind(self, generator: int, newest: int) -> bool:
        return self.version(generator) < self._evaluator.pins.version_for(generator, newest)
