"""The protocol of one learner rank. Every rank makes the same calls, in the same order."""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from msgspec import Struct

from asyncrl.config.learner import Learner
from asyncrl.losses import Loss
from asyncrl.training.metrics import Totals
from asyncrl.training.packing import Datum, Pack, pack_for_ranks
from asyncrl.types import Array

if TYPE_CHECKING:
    from asyncrl.weights.snapshot import Snapshot


class Rendezvous(Struct, frozen=True):
    """Where the ranks meet. Rank 0 also gets the socket, already listening, so no one can take its port."""

    host: str
    port: int
    socket: int | None = None


class TrainerSettings(Struct, frozen=True, kw_only=True):
    """The user's settings, and what placement has resolved for one rank."""

    spec: Learner
    rendezvous: Rendezvous = Rendezvous("127.0.0.1", 0)
    rank: int = 0
    seed: int = 0
    gpu: bool = False
    threads: int | None = None
    token_budget: int = 1024
    activation_checkpointing: bool = False
    takes_turns: bool = False  # with an engine, on one GPU
    shards: int | None = None  # the ranks that share one copy of the model; by default, all
    uses_ipc: bool = True  # engines read snapshots from this GPU; or else these are kept in CPU memory
    is_supervised: bool = False  # then there is no engine, and no sampler's logprob
    image_options: dict[str, Any] | None = None  # the generator's, if the run shows images


class TrainerPath(Struct, frozen=True):
    """The path that a trainer has chosen for its model, and what follows from it."""

    token_budget: int
    why_plain: str | None = None
    is_fp32: bool = False
    copy_cost: float = 0  # what a shared token counts against the budget, for each further sequence
    budget_grows: bool = False  # to twice the longest sequence; otherwise long ones could share nothing

    def pack(self, data: Sequence[Datum], ranks: int) -> list[list[Pack]]:
        longest = max((len(datum.tokens) for datum in data), default=0)
        budget = max(self.token_budget, 2 * longest * self.budget_grows)
        return pack_for_ranks(data, budget, ranks, bool(self.why_plain), self.copy_cost)


class Trainer(Protocol):
    def forward(self, packs: Sequence[Pack]) -> list[Array]:
        """The logprobs of each pack's targets."""

    def forward_backward(self, packs: Sequence[Pack], loss: Loss, *, moved: bool = False) -> Totals:
        """Add to the gradient. Every rank must be given as many packs.

        If the weights have `moved` since the step's start, packs bring any "start_logprobs" as a column.
        """

    def optim_step(self, lr: float, max_grad_norm: float | None) -> float:
        """Apply the gradient and clear it. Returns its norm; if that is not finite, no rank applies it."""

    def peak_memory(self) -> int | None:
        """The most bytes of a GPU that its tensors have held."""

    def snapshot(self) -> "Snapshot | None":
        """A copy of this rank's shard of the weights for the engines, unless an earlier rank has the same."""

    def offload(self) -> None:
        """Frees the GPU's memory. Until it is restored, it can still save and export."""

    def restore(self) -> None: ...

    def seed(self, seed: int) -> None:
        """Set the random state, which is then the same whether or not the run was resumed."""

    def save(self, folder: str) -> None:
        """Write the model and the optimizer, in a form that any number of ranks can load."""

    def load(self, folder: str) -> None: ...

    def export(self, folder: str) -> None:
        """Write a model or an adapter that `from_pretrained` loads."""

    def close(self) -> None: ...


def path_of(trainer: Trainer, settings: TrainerSettings) -> TrainerPath:
    """A user's own trainer need not have one."""
    path = getattr(trainer, "path", None)
    return path if isinstance(path, TrainerPath) else TrainerPath(settings.token_budget)


def weight_rms(trainer: Trainer) -> float:
    """The root mean square of the trained weights. A user's own trainer need not report it."""
    return float(getattr(trainer, "weight_rms", float)())


def begin_save(trainer: Trainer, folder: str) -> Future[list[Path]]:
    """The result lists the files that this rank wrote. A user's own trainer may save at once."""
    if begin := getattr(trainer, "begin_save", None):
        return cast(Future[list[Path]], begin(folder))
    trainer.save(folder)
    saved = Future[list[Path]]()
    saved.set_result([])
    return saved


def build_trainer(settings: TrainerSettings) -> Trainer:
    """Blocks while the model loads."""
    if settings.spec.trainer:
        return cast(Trainer, settings.spec.trainer(settings))
    from asyncrl.training.fsdp import FsdpTrainer

    return FsdpTrainer(settings)
