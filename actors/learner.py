"""The learner: it owns the model, the optimizer and the version counter. Rank 0 leads the others."""

import asyncio
import math
import socket
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from msgspec import structs

from asyncrl.actors.base import Actor, Cargo, Node, PeerLost, Peers, calm_the_collector, together
from asyncrl.advantages import Advantage, AdvantageFunction, group_relative
from asyncrl.checkpoints import Checkpoint
from asyncrl.errors import require, require_choice, require_count, require_positive
from asyncrl.evaluation import Pins
from asyncrl.losses import Loss, ppo
from asyncrl.messages import Array
from asyncrl.runfolder import RunFolder
from asyncrl.seeds import derive_seed
from asyncrl.training import Rendezvous, Totals, TrainerFactory, TrainerSettings, build_trainer
from asyncrl.training.batching import Truncation, check_lag, prepare
from asyncrl.training.packing import Pack, pack_for_ranks
from asyncrl.weights import Collective, Device, Ipc
from asyncrl.wire import Batch

if TYPE_CHECKING:
    from asyncrl.weights.snapshot import Snapshot

T = TypeVar("T")

MAX_SKIPPED_STEPS = 5  # in a row
MAX_SENDERS = 1024  # threads, made as needed: each blocks for as long as its reader takes


class Learner(Node, frozen=True, eq=False):
    """Trains `model` on each batch, with one AdamW update."""

    takes: ClassVar[Cargo] = "batches"
    gives: ClassVar[Cargo] = "weights"

    model: str
    ranks: int = 1
    lr: float = 3e-6
    warmup_steps: int = 3
    max_grad_norm: float | None = 1.0
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.0
    loss: Loss | Callable[..., Any] = ppo()
    advantage: Advantage | AdvantageFunction = Advantage(group_relative)
    mask_truncated: bool = False
    truncation_penalty: float = 0.0
    token_budget: int | None = None
    dtype: str = "auto"
    compile: bool | None = None
    checkpoint_every: int = 25
    keep_checkpoints: int = 2
    options: dict[str, Any] = {}
    trainer: TrainerFactory | None = None

    def __post_init__(self) -> None:
        require_count(
            1, ranks=self.ranks, token_budget=self.token_budget, keep_checkpoints=self.keep_checkpoints
        )
        require_count(0, warmup_steps=self.warmup_steps, checkpoint_every=self.checkpoint_every)
        require_positive(
            or_zero=True,
            lr=self.lr,
            weight_decay=self.weight_decay,
            truncation_penalty=self.truncation_penalty,
        )
        require_positive(max_grad_norm=self.max_grad_norm)
        require_choice(("auto", "bfloat16", "float32"), dtype=self.dtype)
        require(
            all(0 <= beta < 1 for beta in self.betas), f"betas must be from 0 to below 1, not {self.betas}"
        )
        require(
            not {"dtype", "torch_dtype"} & set(self.options), "give dtype to Learner itself, not in options"
        )
        objective(self)


def objective(spec: Learner) -> tuple[Advantage, Loss]:
    """A plain function stands for one with the usual needs."""
    advantage = spec.advantage if isinstance(spec.advantage, Advantage) else Advantage(spec.advantage)
    require(callable(advantage.function), f"an advantage must be a function, not {advantage.function!r}")
    return advantage, spec.loss if isinstance(spec.loss, Loss) else Loss(spec.loss)


class LearnerActor(Actor):
    def __init__(
        self, spec: Learner, settings: TrainerSettings, folder: RunFolder, checkpoint: Checkpoint | None
    ) -> None:
        self._spec = spec
        self._settings = settings
        self._folder = folder
        self._checkpoint = checkpoint
        self._advantage, self._loss = objective(spec)
        self._thread = ThreadPoolExecutor(1, "trainer")  # one thread, so two collectives never interleave
        self._stepping = asyncio.Lock()  # and one step, so every rank gets its calls in the same order
        self._snapshots: dict[int, Snapshot] = {}
        self._version = self._saved = checkpoint.version if checkpoint else 0
        self._skipped = self._computing = 0
        if settings.rank == 0:
            from asyncrl.actors.remote import node_address

            host = node_address()
            listener = socket.create_server(
                (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
            self._rendezvous = Rendezvous(host, listener.getsockname()[1], listener.detach())

    async def start(self, peers: Peers) -> None:
        await super().start(peers)
        self._folder.check_shared()
        if self._settings.rank != 0:
            self._rendezvous = await peers.learners[0].rendezvous()
        settings = structs.replace(self._settings, rendezvous=self._rendezvous)
        self._trainer = await self._compute(build_trainer, self._spec.trainer, settings)
        if self._checkpoint:
            await self._compute(self._trainer.load, str(self._checkpoint.trainer))
            await self._take_snapshot()
        calm_the_collector()
        self._senders = ThreadPoolExecutor(MAX_SENDERS)
        self._ranks = [self, *peers.learners[1:]]

    async def run(self) -> None:
        """Rank 0 waits for a batch, which finished groups make. The other ranks only answer its calls."""
        if self._settings.rank != 0:
            await self.linger()
        buffer, every = self._peers.buffer, self._spec.checkpoint_every
        if self._checkpoint:
            await self._publish(Pins())
        while isinstance(batch := await buffer.next_batch(), Batch):
            # The ledger hears first, so that no generator names a version that it does not know.
            pins = await buffer.end_step(await self.step(batch))
            # And is saved before the new weights go out, which makes a synchronous run resume exactly.
            saved = await buffer.save() if every and batch.step % every == 0 else None
            await self._publish(pins)
            if saved:
                await self._commit(*saved)
        if batch == "trained":  # first: if the disk has room for only one of them, let it be the model
            await together(*(rank.export() for rank in self._ranks))
        if self._version > self._saved and (every or batch == "stopped"):
            await self._commit(*await buffer.save())

    def describe(self) -> str:
        if not hasattr(self, "_trainer"):
            return "is loading the model, or waits for the other ranks"
        waits = (
            "its computation or the other ranks" if self._computing or self._stepping.locked() else "a batch"
        )
        return f"is at version {self._version} and waits for {waits}"

    async def close(self) -> None:
        if hasattr(self, "_trainer") and not self._computing:  # a collective may never return
            await self._compute(self._trainer.close)

    async def step(self, batch: Batch) -> dict[str, Any]:
        async with self._stepping:
            if batch.step != self._version + 1:
                raise RuntimeError(f"was given step {batch.step} at version {self._version}")
            spec = self._spec
            lr = spec.lr * min(1, batch.step / (spec.warmup_steps + 1))
            shares = await self._compute(self._share_out, batch)
            results = await together(
                *(rank.train(packs, lr) for rank, packs in zip(self._ranks, shares, strict=True))
            )

            grad_norm = results[0][1]
            self._skipped = 0 if math.isfinite(grad_norm) else self._skipped + 1
            if self._skipped == MAX_SKIPPED_STEPS:
                raise RuntimeError(f"the gradient was not finite in {self._skipped} steps in a row")
            metrics = _combine(
                [totals for totals, _ in results], [pack for packs in shares for pack in packs]
            )
            metrics["learner_peak_bytes"] = self._trainer.peak_memory()
            return metrics | {"lr": lr, "grad_norm": grad_norm, "skipped": self._skipped > 0}

    async def train(self, packs: list[Pack], lr: float) -> tuple[Totals, float]:
        """This rank's part of a step."""
        await self._compute(
            self._trainer.seed, derive_seed(self._settings.seed, self._version, self._settings.rank)
        )
        totals = await self._compute(self._trainer.forward_backward, packs, self._loss)
        grad_norm = await self._compute(self._trainer.optim_step, lr, self._spec.max_grad_norm)
        self._version += 1
        await self._take_snapshot()
        return totals, grad_norm

    async def save(self, folder: str) -> None:
        await self._compute(self._trainer.save, folder)

    async def export(self) -> None:
        await self._compute(self._trainer.export, str(self._folder.model))

    async def rendezvous(self) -> Rendezvous:
        return structs.replace(self._rendezvous, socket=None)

    async def device(self) -> Device:
        return self._trainer.device

    # Snapshots are read off the trainer's thread, so a transfer neither waits for a step nor delays one.

    async def bucket(self, version: int, number: int) -> Array:
        return await asyncio.to_thread(self._snapshots[version].bucket, number)

    async def share(self, version: int) -> Ipc:
        return await asyncio.to_thread(self._snapshots[version].share)

    async def send(self, version: int, group: Collective) -> None:
        try:
            await asyncio.wrap_future(self._senders.submit(self._snapshots[version].send, group))
        except RuntimeError as error:  # how torch says that the reader has gone
            raise PeerLost(str(error)) from error

    async def free(self, versions: list[int]) -> None:
        for version in versions:
            del self._snapshots[version]

    async def _take_snapshot(self) -> None:
        if snapshot := await self._compute(self._trainer.snapshot):
            self._snapshots[self._version] = snapshot

    async def _publish(self, pins: Pins) -> None:
        await self._peers.broadcaster.publish(self._version, self._snapshots[self._version].layout, pins)

    async def _commit(self, desk: bytes, logs: dict[str, int]) -> None:
        """The generators go on meanwhile, as far as the staleness bound lets them."""
        checkpoints = self._folder.checkpoints
        async with self._stepping:
            draft = await self._compute(checkpoints.begin, self._version, logs)
            await together(*(rank.save(str(draft.trainer)) for rank in self._ranks))
            await self._compute(checkpoints.commit, draft, desk, self._spec.keep_checkpoints)
            self._saved = self._version

    def _share_out(self, batch: Batch) -> list[list[Pack]]:
        groups = [parcel.open() for parcel in batch.parcels]
        check_lag(groups, batch.step, batch.max_staleness)
        truncation = Truncation(self._spec.mask_truncated, self._spec.truncation_penalty)
        data = prepare(groups, self._advantage, self._loss, truncation)
        return pack_for_ranks(data, self._settings.token_budget, self._settings.ranks)

    async def _compute(self, function: Callable[..., T], *arguments: Any) -> T:
        self._computing += 1
        try:
            return await asyncio.wrap_future(self._thread.submit(function, *arguments))
        finally:
            self._computing -= 1


def _combine(ranks: list[Totals], packs: list[Pack]) -> dict[str, Any]:
    scored = sum(len(pack.targets) for pack in packs if not pack.filler)
    sums: Counter[str] = Counter()
    for totals in ranks:
        sums.update(totals.sums)
    return {
        "loss": sum(totals.loss for totals in ranks),
        "scored_tokens": scored,
        "logprob_gap_mean": sums.pop("logprob_gap") / scored,
        "logprob_gap_max": max(totals.gap_max for totals in ranks),
        **{f"loss/{name}": total / scored for name, total in sums.items()},
    }
