"""The GPUs that a cluster has, and the errors for too few."""

from collections import Counter

from msgspec import Struct, structs

from asyncrl.errors import ConfigError


class Hardware(Struct, frozen=True):
    cores: int  # of one node
    gpus: int = 0
    gpu_bytes: int = 0  # free on each
    gpus_per_node: int = 8
    node_gpus: tuple[int, ...] = ()  # of each node, if they are known
    spot_gpus: tuple[int, ...] = ()  # of those among them that only engines may use

    @property
    def nodes(self) -> list[int]:
        """The GPUs of each node, largest first."""
        full, rest = divmod(self.gpus - sum(self.node_gpus), self.gpus_per_node)
        return sorted(filter(None, [*self.node_gpus, *[self.gpus_per_node] * full, rest]), reverse=True)

    @property
    def lasting_gpus(self) -> int:
        return self.gpus - sum(self.spot_gpus)

    def grown_to(self, gpus: int) -> "Hardware":
        return structs.replace(self, gpus=gpus)

    def engines_beside(self, taken: int, parallel: int) -> int:
        """Returns how many engines fit, each on one node, once `taken` GPUs have filled the largest nodes."""
        engines = sum(gpus // parallel for gpus in self.spot_gpus)
        for gpus in (Counter(self.nodes) - Counter(self.spot_gpus)).elements():
            engines += max(0, gpus - taken) // parallel
            taken = max(0, taken - gpus)
        return 0 if taken else engines


class TooFewGpus(ConfigError):
    """On a cluster this may pass, when more nodes join."""

    def __init__(self, needs: dict[str, int], available: int, message: str | None = None) -> None:
        self.needed = total = sum(needs.values())
        rows = {name: n for name, n in needs.items() if n} | {"needed": total, "available": available}
        table = "".join(f"\n  {name:<20}{count:>4}" for name, count in rows.items())
        super().__init__(message or f"the pipeline needs {total} GPUs, and Ray has {available}{table}")
