"""Where an episode's time goes."""

from asyncrl.utils.timers import Timer


class Timers:
    """Time spent in the engine and in rewards, by one episode or by all of a generator's."""

    __slots__ = ("engine", "reward")

    def __init__(self, parent: "Timers | None" = None) -> None:
        self.engine: Timer = Timer(parent.engine if parent else None)
        self.reward: Timer = Timer(parent.reward if parent else None)

    def take(self) -> dict[str, float]:
        return {"engine": self.engine.take(), "reward": self.reward.take()}
