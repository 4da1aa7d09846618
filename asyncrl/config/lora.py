from typing import Annotated

from asyncrl.errors import require, require_count
from asyncrl.utils.schema import POSITIVE, Setting, Settings

MAX_RANK = 512  # vLLM's


class Lora(Settings, frozen=True):
    """Train an adapter on a frozen base. `targets` names linear layers; by default, all but the head.

    The routed experts of a mixture are adapted only with `experts`.
    """

    rank: int = 16
    alpha: Annotated[float, Setting("LoRA", "scales the adapter by alpha/rank", POSITIVE, "lora_alpha")] = 32
    targets: tuple[str, ...] | None = None
    merge: Annotated[bool, Setting("LoRA", "export the merged model", flag="lora_merge")] = False
    experts: Annotated[bool, Setting("LoRA", "also adapt each routed expert", flag="lora_experts")] = False

    def __post_init__(self) -> None:
        require_count(1, rank=self.rank)
        require(self.rank <= MAX_RANK, f"a LoRA's rank may be at most {MAX_RANK}, not {self.rank}")
        fits = not self.experts or 2 * self.rank <= MAX_RANK
        require(fits, f"with experts, a LoRA's rank may be at most {MAX_RANK // 2}, not {self.rank}")
        super().__post_init__()
        valid = self.targets is None or (self.targets and not isinstance(self.targets, str))
        require(valid, f"targets must be a tuple of layers' names, not {self.targets!r}")


class StoredLora(Lora, frozen=True):
    """An adapter that is trained further. Its folder decides each layer's rank, scale and first weights."""

    folder: str = ""
