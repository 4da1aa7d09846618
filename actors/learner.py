"""The learner: it owns the model, the optimizer and the version counter. Rank 0 leads the others."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asyncrl.actors.peers import PeerLost, Peers
from asyncrl.actors.trainer_base import TrainerActor
from asyncrl.config.learner import Learner, objective
from asyncrl.config.lr_schedules import rate_at
from asyncrl.scheduling.evaluation import EvalPins
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.run_folder import RunFolder
from asyncrl.training import Trainer, TrainerSettings, build_trainer
from asyncrl.training.batching import Truncation
from asyncrl.training.metrics import Totals, summarise
from asyncrl.training.step import Share, TrainStep
from asyncrl.types import Array
from asyncrl.utils.queues import Signal
from asyncrl.utils.seeds import derive_seed
from asyncrl.utils.tasks import gather_or_cancel
from asyncrl.weights import Collective, Device, Ipc
from asyncrl.wire import Batch

if TYPE_CHECKING:
    from asyncrl.weights.snapshot import Snapshot

MAX_SKIPPED_STEPS = 5  # in a row
MAX_SENDERS = 1024  # threads, made as needed: each blocks for as long as its reader takes


class LearnerActor(TrainerActor[Trainer]):
    def __init__(
        self,
        spec: Learner,
        settings: TrainerSettings,
        folder: RunFolder,
        checkpoint: Checkpoint | None,
        steps: int | None,
    ) -> None:
        """`steps` is the length of the run, for the schedule."""
        super().__init__(settings)
        self._steps = steps
        self._spec = spec
        self._folder = folder
        self._checkpoint = checkpoint
        truncation = Truncation(spec.mask_truncated, spec.truncation_penalty)
        self._train_step = TrainStep(*objective(spec), truncation, spec.updates_per_batch, spec.max_grad_norm)
        self._stepping = asyncio.Lock()  # one step at a time, so every rank gets its calls in the same order
        self._snapshots: dict[int, Snapshot] = {}
        self._version = self._saved = checkpoint.version if checkpoint else 0
        self._skipped = 0
        self._resting = False  # it has left the GPU to the engine
        self._changed = Signal()

    async def start(self, peers: Peers) -> None:
        await super().start(peers)
        self._folder.check_shared()
        await self._build(partial(build_trainer, self._spec.trainer), peers.learners[0])
        if self._checkpoint:
            await self._compute(self._trainer.load, str(self._checkpoint.trainer))
            await self._take_snapshot()
        await self._end_turn()
        self._senders = ThreadPoolExecutor(MAX_SENDERS)
        self._ranks = [self, *peers.learners[1:]]

    async def run(self) -> None:
        """Rank 0 waits for a batch, which finished groups make. The other ranks only answer its calls."""
        if self._settings.rank != 0:
            await self.wait_forever()
        buffer, every = self._peers.buffer, self._spec.checkpoint_every
        if self._checkpoint:
            await self._publish(EvalPins())
        while isinstance(batch := await buffer.next_batch(), Batch):
            # The ledger hears first, so that no generator names a version that it does not know.
            pins = await buffer.end_step(await self.step(batch))
            # And is saved before the new weights go out, which makes a synchronous run resume exactly.
            saved = await buffer.save() if every and batch.step % every == 0 else None
            await self._publish(pins)
            if self._spec.export_every and batch.step % self._spec.export_every == 0:
                await self._export(self._folder.exports / f"step-{batch.step:06}")
            if saved:
                await self._commit(*saved)
        if batch == "trained":  # first: if the disk has room for only one of them, let it be the model
            await self._export(self._folder.model)
        if self._version > self._saved and (every or batch == "stopped"):
            await self._commit(*await buffer.save())

    def describe(self) -> str:
        if not hasattr(self, "_trainer"):
            return "is loading the model, or waits for the other ranks"
        waits = "a batch"
        if self._computing or self._stepping.locked():
            waits = "the engine to sleep" if self._resting else "its computation or the other ranks"
        return f"is at version {self._version} and waits for {waits}"

    async def rewire(self, peers: Peers) -> None:
        self._peers = peers
        self._changed.fire()

    async def wait_until_offloaded(self) -> None:
        """For an engine that is about to start: waits until the GPU is its own."""
        await self._changed.until(lambda: self._resting)

    async def step(self, batch: Batch) -> dict[str, Any]:
        async with self._stepping:
            if batch.step != self._version + 1:
                raise RuntimeError(f"was given step {batch.step} at version {self._version}")
            spec = self._spec
            lr = (spec.lr or 0) * rate_at(batch.step, self._steps, spec.warmup_steps, spec.schedule)
            budget, ranks = self._settings.token_budget, self._settings.ranks
            shares, entropy = await self._compute(self._train_step.split, batch, budget, ranks)
            await self._begin_turn()
            results = await gather_or_cancel(
                *(rank.train(share, lr) for rank, share in zip(self._ranks, shares, strict=True))
            )
            await self._end_turn()

            updates = results[0]
            grad_norm = sum(norm for _, norm in updates) / len(updates)
            self._skipped = 0 if math.isfinite(grad_norm) else self._skipped + 1
            if self._skipped == MAX_SKIPPED_STEPS:
                raise RuntimeError(f"the gradient was not finite in {self._skipped} steps in a row")
            metrics = summarise([totals for rank in results for totals, _ in rank], len(updates))
            metrics |= {"entropy": entropy, "learner_peak_bytes": self._trainer.peak_memory()}
            return metrics | {"lr": lr, "grad_norm": grad_norm, "skipped": self._skipped > 0}

    async def train(self, share: Share, lr: float) -> list[tuple[Totals, float]]:
        """This rank's part of a step."""
        seed = derive_seed(self._settings.seed, self._version, self._settings.rank)
        await self._compute(self._trainer.seed, seed)
        result = await self._compute(self._train_step.train, self._trainer, share, lr)
        self._version += 1
        await self._take_snapshot()
        return result

    async def save(self, folder: str) -> None:
        await self._compute(self._trainer.save, folder)

    async def export(self, folder: str) -> None:
        await self._compute(self._trainer.export, folder)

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

    async def _begin_turn(self) -> None:
        """Waits for the engine to sleep; or if it has died, for the one that takes its place."""
        while self._resting:
            peers = self._peers
            with suppress(PeerLost):
                await gather_or_cancel(*(each.sleep_at(self._version) for each in peers.generators.values()))
                self._resting = False
                await self.restore()
                return
            await self._changed.until(lambda: self._peers is not peers)  # noqa: B023

    async def _end_turn(self) -> None:
        """The engine wakes when the new weights reach it."""
        if self._settings.takes_turns:
            await self.offload()
            self._resting = True
            self._changed.fire()

    async def _take_snapshot(self) -> None:
        if snapshot := await self._compute(self._trainer.snapshot):
            self._snapshots[self._version] = snapshot

    async def _publish(self, pins: EvalPins) -> None:
        await self._peers.broadcaster.publish(self._version, self._snapshots[self._version].layout, pins)

    async def _export(self, folder: Path) -> None:
        await gather_or_cancel(*(rank.export(str(folder)) for rank in self._ranks))

    async def _commit(self, scheduler: bytes, logs: dict[str, int]) -> None:
        """The generators go on meanwhile, as far as the staleness bound lets them."""
        checkpoints = self._folder.checkpoints
        async with self._stepping:
            draft = await self._compute(checkpoints.begin, self._version, logs)
            await gather_or_cancel(*(rank.save(str(draft.trainer)) for rank in self._ranks))
            await self._compute(checkpoints.commit, draft, scheduler, self._spec.keep_checkpoints)
            self._saved = self._version
