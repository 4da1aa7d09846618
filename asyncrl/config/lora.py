"""LoRA's settings. `adapters` holds what needs torch."""

from msgspec import Struct

from asyncrl.errors import require, require_count, require_positive

MAX_RANK = 512  # vLLM's


class Lora(Struct, frozen=True):
    """Train an adapter on a frozen base. `targets` names linear layers; by default, all but the head."""

    rank: int = 16
    alpha: float = 32
    targets: tuple[str, ...] | None = None
    merge: bool = False  # export the whole model with the adapter merged in, and not the adapter

    def __post_init__(self) -> None:
        require_count(1, rank=self.rank)
        require(self.rank <= MAX_RANK, f"a LoRA's rank may be at most {MAX_RANK}, not {self.rank}")
        require_positive(alpha=self.alpha)
        valid = self.targets is None or (self.targets and not isinstance(self.targets, str))
        require(valid, f"targets must be a tuple of layers' names, not {self.targets!r}")
