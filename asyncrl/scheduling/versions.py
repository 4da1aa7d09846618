"""The broadcaster's decisions: which version each generator loads, and which snapshots can be freed."""

from asyncrl.scheduling.evaluation import EvalPins
from asyncrl.weights import Layout


class VersionTracker:
    """A generator loads only the newest version, so a slow one skips those between."""

    def __init__(self) -> None:
        self.newest = 0
        self.pins = EvalPins()
        self.layouts: dict[int, Layout] = {}  # of the snapshots that the learner keeps
        self.loading: dict[int, int] = {}  # a version, by generator

    def publish(self, version: int, layout: Layout) -> None:
        self.newest = max(self.newest, version)
        self.layouts[version] = layout

    def pin(self, pins: EvalPins) -> None:
        """Pins come from both the buffer and the learner, so they may arrive out of order."""
        self.pins = max(self.pins, pins, key=lambda each: each.serial)

    def begin_load(self, generator: int, held: int) -> int | None:
        """Returns the version that it should load, if any, and keeps that snapshot until `end_load`."""
        version = self.pins.version_for(generator, self.newest)
        if version <= held or version not in self.layouts:
            return None
        self.loading[generator] = version
        return version

    def end_load(self, generator: int) -> None:
        self.loading.pop(generator, None)

    def take_unused(self) -> list[int]:
        """Forgets and returns the older versions that no generator or evaluation needs."""
        unused = list(self.layouts.keys() - {self.newest, self.pins.version, *self.loading.values()})
        for version in unused:
            del self.layouts[version]
        return unused
