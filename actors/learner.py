"""The learner: it owns the model, the optimizer and the version counter. Rank 0 calls the others."""

import asyncio
import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from asyncrl.actors.address import node_address
from asyncrl.actors.base import describe_path
from asyncrl.actors.checkpointer import Checkpointer
from asyncrl.actors.exporter import Exporter
from asyncrl.actors.gpu_lock import GpuLock
from asyncrl.actors.peers import PeerLost, Peers
from asyncrl.actors.trainer_base import TrainerActor
from asyncrl.scheduling.collapse import Collapsed
from asyncrl.scheduling.evaluation import EvalPins
from asyncrl.scheduling.liveness import Silence
from asyncrl.storage.checkpoints import Checkpoint, Digest, digest
from asyncrl.storage.run_folder import RunFolder
from asyncrl.training import Trainer, TrainerSettings, begin_save, build_trainer, path_of, weight_rms
from asyncrl.training.held_out import pack_rows, row_losses
from asyncrl.training.metrics import Totals, summarise, without_sampler
from asyncrl.training.packing import Pack
from asyncrl.training.state import Diverged, LearnerState
from asyncrl.training.step import Share, count_forward_tokens, split_batch, train_share
from asyncrl.types import Array
from asyncrl.utils.seeds import derive_seed
from asyncrl.utils.tasks import first_completed, gather_or_cancel
from asyncrl.weights import Address, Ipc, Layout
from asyncrl.weights.tcp import Read, Server
from asyncrl.wire import Batch, GroupResult

if TYPE_CHECKING:
    from asyncrl.weights.snapshot import Snapshot

STEP_LIMITS = 10  # a step may take this many times the freeze timeout, since it may have to compile
_NO_WEIGHTS = Layout("float32", ())


class LearnerActor(TrainerActor[Trainer]):
    def __init__(
        self, settings: TrainerSettings, folder: RunFolder, checkpoint: Checkpoint | None, steps: int | None
    ) -> None:
        super().__init__(settings)
        self._spec, self._folder, self._checkpoint = settings.spec, folder, checkpoint
        self._state = LearnerState(settings.spec, steps, checkpoint.version if checkpoint else 0)
        self._gpu = GpuLock(self._move_engines, self.move, "training", enabled=settings.takes_turns)
        self._stepping = asyncio.Lock()  # one step at a time, so every rank gets its calls in the same order
        self._in_step = asyncio.Lock()  # until the buffer has the step too, a checkpoint would not match it
        self._snapshots: dict[int, Snapshot] = {}
        self._training = Silence()
        self._weight_rms = 0.0
        self._server: Server | None = None
        self._held_by_saves = 0.0  # seconds, up to the last step

    async def start(self, peers: Peers) -> str | None:
        await super().start(peers)
        self._folder.check_shared()
        await self._build(build_trainer, peers.learners[0])
        self._path = path_of(self._trainer, self._settings)
        self._state.first_rms = await self._compute(weight_rms, self._trainer)
        self._state.lr_factor = self._folder.rollbacks.lr_factor(self._spec.lr)
        if self._checkpoint:
            await self._compute(self._trainer.load, str(self._checkpoint.trainer))
            await self._take_snapshot()
        await self._gpu.hand_to("sampling")
        self._ranks = [self, *peers.learners[1:]]
        spec, keep = self._spec, self._spec.keep_checkpoints
        self._checkpointer = Checkpointer(self._folder.checkpoints, keep, self._ranks, peers.buffer)
        self._exporter = Exporter(spec, self._folder, self._state, self._ranks, peers.buffer, self._compute)
        is_silent = self._settings.rank or spec.trainer
        return None if is_silent else describe_path("learner", self._path.why_plain)

    async def run(self) -> None:
        """Rank 0 waits for batches. The other ranks only answer its calls."""
        if self._settings.rank != 0:
            await self.wait_forever()
        follows = [best.follow()] if (best := self._exporter.best) else []
        await first_completed(self._lead(), self._checkpointer.watch(), *follows)

    async def close(self) -> None:
        if hasattr(self, "_checkpointer"):
            with suppress(Exception):  # a restart can use the checkpoint before, if this one fails
                await self._checkpointer.finish()
        if self._server:
            self._server.close()
        await super().close()

    async def checkpoint(self) -> int:
        """Saves once the current step has ended, and returns the version."""
        async with self._in_step:
            if self._state.last_checkpoint_due(stopped=True):
                await self._begin_checkpoint(*await self._peers.buffer.save())
            version = self._state.version
        await self._checkpointer.finish()
        return version

    async def is_computing(self) -> bool:
        is_saving = hasattr(self, "_checkpointer") and self._checkpointer.is_writing
        return is_saving or await super().is_computing()

    async def check_work(self, interval: float, limit: float) -> str | None:
        self._training.check(interval)
        hung = self._training.has_worked and self._training.exceeds(STEP_LIMITS * limit)
        return f"its step has not ended in {self._training.seconds:.0f} s" if hung else None

    def describe(self) -> str:
        if not hasattr(self, "_checkpointer"):
            return "is loading the model, or waits for the other ranks"
        waits = "a batch"
        if self._computing or self._stepping.locked():
            offloaded = self._gpu.holder == "sampling"
            waits = "the engine to sleep" if offloaded else "its computation or the other ranks"
        writing = "; a checkpoint is being written" * self._checkpointer.is_writing
        return f"is at version {self._state.version} and waits for {waits}{writing}"

    async def wait_until_offloaded(self) -> None:
        await self._gpu.until_held_by("sampling")

    async def step(self, batch: Batch) -> dict[str, Any]:
        async with self._stepping:
            lr = self._state.lr_for(batch.step, batch.length_by_data)
            shares, entropy = await self._compute(split_batch, self._spec, batch, self._path)
            async with self._gpu.of("training"):
                pairs = zip(self._ranks, shares, strict=True)
                results = await gather_or_cancel(*(rank.train(share, lr) for rank, share in pairs))
            await self._gpu.hand_to("sampling")

            updates = results[0]
            grad_norm = sum(norm for _, norm in updates) / len(updates)
            metrics = summarise([totals for rank in results for totals, _ in rank], len(updates))
            metrics |= {"entropy": entropy, "learner_peak_bytes": self._trainer.peak_memory()}
            metrics |= {"forward_tokens": count_forward_tokens(shares, self._path), **self._save_times()}
            self._state.check_weights(self._weight_rms, metrics["logprob_gap_mean"])
            metrics = without_sampler(metrics) if self._settings.is_supervised else metrics
            return metrics | {"lr": lr, "grad_norm": grad_norm, "skipped": self._state.was_skipped(grad_norm)}

    async def train(self, share: Share, lr: float) -> list[tuple[Totals, float]]:
        """This rank's part of a step."""
        seed = derive_seed(self._settings.seed, self._state.version, self._settings.rank)
        await self._compute(self._trainer.seed, seed)
        with self._training.waiting():
            result = await self._compute(train_share, self._spec, self._trainer, share, lr)
            self._weight_rms = await self._compute(weight_rms, self._trainer)
            self._state.version += 1
            await self._take_snapshot()
        return result

    async def held_out(self, results: list[GroupResult]) -> list[float]:
        """Returns the loss of each row of a supervised evaluation."""
        async with self._in_step, self._stepping:
            assert {result.lease.version for result in results} == {self._state.version}
            groups = [result.open() for result in results]
            shares = await self._compute(pack_rows, groups, self._path, len(self._ranks))
            scored = await gather_or_cancel(*(r.forward(s) for r, s in zip(self._ranks, shares, strict=True)))
        return row_losses(zip(itertools.chain(*shares), itertools.chain(*scored), strict=True), len(results))

    async def forward(self, packs: Sequence[Pack]) -> list[Array]:
        return await self._compute(self._trainer.forward, packs)

    async def begin_save(self, folder: str) -> None:
        self._saving = await self._compute(begin_save, self._trainer, folder)

    async def end_save(self) -> dict[str, Digest]:
        """Waits until this rank's files are written, and returns their checksums."""
        paths = await asyncio.wrap_future(self._saving)
        return {str(path): await asyncio.to_thread(digest, path) for path in paths}

    async def export(self, folder: str) -> None:
        await self._compute(self._trainer.export, folder)

    # Snapshots are read off the trainer's thread, so a transfer neither waits for a step nor delays one.

    async def address(self) -> Address:
        self._server = self._server or Server(node_address(), self._open)
        return self._server.address

    async def read(self, version: int, bucket: int, start: int, size: int) -> Array:
        return self._snapshots[version].bucket(bucket)[start : start + size]

    async def share(self, version: int) -> Ipc:
        return await asyncio.to_thread(self._snapshots[version].share)

    async def free(self, versions: list[int]) -> None:
        for version in versions:
            self._snapshots.pop(version, None)

    @contextmanager
    def _open(self, version: int) -> Iterator[Read]:
        yield lambda bucket, start, size: self._snapshots[version].bucket(bucket).data[start : start + size]

    async def _lead(self) -> None:
        buffer, state, best = self._peers.buffer, self._state, self._exporter.best
        if best:
            async with self._in_step:
                await best.begin()
        if self._checkpoint:
            await self._publish(EvalPins())
        try:
            while isinstance(batch := await buffer.next_batch(), Batch):
                async with self._in_step:
                    await self._train_and_publish(batch)
            async with self._in_step:
                await self._checkpointer.finish()
                if batch == "trained":  # first: if the disk has room for only one, let it be the model
                    await self._exporter.at_end()
                if state.last_checkpoint_due(stopped=batch == "stopped"):
                    await self._begin_checkpoint(*await buffer.save())
                    await self._checkpointer.finish()
                await self._checkpointer.prune(at_end=batch == "trained")
            if best:
                await best.finish()
        except Diverged as error:
            await self._checkpointer.finish()
            cause = f"training has diverged by step {state.version}: {error}"
            raise Collapsed(cause, await buffer.healthy_version()) from None

    async def _train_and_publish(self, batch: Batch) -> None:
        buffer, state = self._peers.buffer, self._state
        try:
            metrics = await self.step(batch)
        except BaseException:
            state.saved_version = sys.maxsize  # the weights are unfit to save, even on request
            raise
        # The ledger is told first, so that no generator names a version that it does not know.
        pins = await buffer.end_step(metrics, self._path.is_fp32)
        # It is saved before the new weights go out, which makes a synchronous run resume exactly.
        saved = await buffer.save() if state.checkpoint_due() else None
        await self._exporter.after_step(is_ranked=pins.is_ranked and pins.version == state.version)
        await self._publish(pins)
        await (self._begin_checkpoint(*saved) if saved else self._checkpointer.prune())

    async def _move_engines(self, onto_gpu: bool) -> None:
        """An engine wakes by itself, when new weights reach it. For a dead one, waits for its replacement."""
        while not onto_gpu:
            peers, version = self._peers, self._state.version
            with suppress(PeerLost):
                await gather_or_cancel(*(each.sleep_at(version) for each in peers.generators.values()))
                return
            await self._changed.until(lambda: self._peers is not peers)  # noqa: B023

    async def _take_snapshot(self) -> None:
        if not self._settings.is_supervised and (snapshot := await self._compute(self._trainer.snapshot)):
            self._snapshots[self._state.version] = snapshot

    async def _publish(self, pins: EvalPins) -> None:
        version = self._state.version
        layout = _NO_WEIGHTS if self._settings.is_supervised else self._snapshots[version].layout
        await self._peers.broadcaster.publish(version, layout, pins)

    async def _begin_checkpoint(self, scheduler_state: bytes, logs: dict[str, int]) -> None:
        self._state.check_before_saving()
        async with self._stepping:
            await self._checkpointer.begin(self._state.version, scheduler_state, logs)
            self._state.saved_version = self._state.version

    def _save_times(self) -> dict[str, float | None]:
        held = self._checkpointer.seconds_held + getattr(self._trainer, "seconds_waited_for_saves", 0)
        before, self._held_by_saves = self._held_by_saves, held
        took = self._checkpointer.take_last_seconds()
        return {"save_wait_seconds": round(held - before, 4), "save_seconds": took}
