"""One rank of the learner: fp32 master weights under FSDP2, computed in the engine's dtype."""

from collections.abc import Container, Iterator, Sequence
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from asyncrl.config.learner import given_model, needs_reference
from asyncrl.config.lora import StoredLora
from asyncrl.errors import RunError, first_few
from asyncrl.losses import Loss, MicroBatch
from asyncrl.models import loading
from asyncrl.models.experts import expert_modules
from asyncrl.models.image_processor import ImageProcessor
from asyncrl.models.lora import PREFIX, is_in_tower, lora_disabled, lora_replaced, lora_tensors
from asyncrl.models.sizes import copy_cost, shape_of
from asyncrl.training import TrainerPath, TrainerSettings, checkpointing
from asyncrl.training.accumulator import Accumulator
from asyncrl.training.attention import has_flash, to_device
from asyncrl.training.export import Exporter, Readers
from asyncrl.training.metrics import Totals
from asyncrl.training.offload import CpuOffload, trim_cache
from asyncrl.training.optimizer import Adam, Optimizer, local
from asyncrl.training.packing import Datum, Pack
from asyncrl.training.sharding import load_checked, load_sharded, wrap_forwards
from asyncrl.types import Array
from asyncrl.weights.snapshot import Snapshot, plan_layout

TIMEOUT = timedelta(minutes=30)
PLAIN_LOGIT_COPIES = 5  # with their gradients, and the steps of a soft cap


class FsdpTrainer:
    def __init__(self, settings: TrainerSettings) -> None:
        self._settings = settings
        self._spec = spec = settings.spec
        self._device = device = loading.claim_device(settings.gpu, settings.threads)
        dtype = loading.compute_dtype(spec.dtype, device)
        self._store = _join_ranks(settings, device)

        options = settings.image_options
        images = None if options is None else ImageProcessor(given_model(spec), spec.options, options, dtype)
        self._logprob_model, why_plain = load_checked(settings, device, dtype, images)
        model = self._logprob_model.model
        budget = _plain_budget(model, settings) if why_plain else settings.token_budget
        shared_cost = copy_cost(model) if settings.gpu and not why_plain else 0
        # On a CPU, memory has not set the budget.
        grows = not (settings.gpu or why_plain or spec.token_budget)
        self.path = TrainerPath(budget, why_plain, dtype == torch.float32, shared_cost, grows)
        self._exporter = Exporter(model, spec, settings.rank, images)
        self._reference = None  # under LoRA the base model serves, with any adapter that was given
        if needs_reference(spec) and not spec.lora:
            self._reference = load_sharded(settings, device, dtype).requires_grad_(False)
            self._reference.take_path(fast=not why_plain)
        # Router replay cannot be compiled, and neither can all the code that the plain path runs.
        compiles_well = has_flash(device, dtype) and not why_plain and not expert_modules(model)
        compiled = compiles_well if spec.compile is None else spec.compile
        # Eager attention would keep a score for each pair of tokens, in every layer.
        is_eager = model.config.get_text_config()._attn_implementation == "eager"
        recomputed = settings.activation_checkpointing or (
            settings.gpu and is_eager and spec.activation_checkpointing is None
        )
        for logprob_model in filter(None, (self._logprob_model, self._reference)):
            wrap_forwards(logprob_model, compiled=compiled, recomputed=recomputed)
        trained = loading.trained_parameters(model, vision=spec.train_vision)
        self._masters: dict[str, Any] = lora_tensors(model) or trained
        given = self._masters if isinstance(spec.lora, StoredLora) and needs_reference(spec) else {}
        self._given_adapter = {name: nn.Parameter(each.data.clone(), False) for name, each in given.items()}
        shards = 1 if spec.lora else settings.shards or spec.ranks  # every rank has the whole adapter
        self._layout = plan_layout(loading.shapes(self._masters), dtype, shards=shards)
        self._writer = checkpointing.ShardWriter(self._store, settings.rank, spec.ranks, shards)
        adam = Adam(spec.betas, spec.weight_decay)
        self._optimizer = Optimizer(self._masters, adam, offload=spec.offload_optimizer)
        self._cpu_offload = CpuOffload()
        if compiled:
            self._warm_up()

    def forward(self, packs: Sequence[Pack]) -> list[Array]:
        return [_score(self._logprob_model, pack).cpu().numpy() for pack in packs]

    def forward_backward(self, packs: Sequence[Pack], loss: Loss, *, moved: bool = False) -> Totals:
        sums = Accumulator(self._device)
        for pack in packs:
            if self._spec.ranks == 1 and not self._settings.activation_checkpointing:
                # On one rank, cast the weights and reduce the gradient once, not for each pack.
                self._logprob_model.set_requires_gradient_sync(pack is packs[-1])
                self._logprob_model.set_reshard_after_backward(pack is packs[-1])
            reference = self._score_reference(pack) if "reference_logprobs" in loss.needs else None
            logprobs, entropy = self._logprob_model(pack, entropy="entropy" in loss.needs)
            if pack.filler:
                (logprobs.sum() * 0).backward()
                continue
            columns = self._tensors(pack.columns)
            start = columns.get("start_logprobs") if moved else logprobs.detach()
            batch = MicroBatch(
                boundaries=to_device(pack.boundaries, self._device).long(),
                sampler_logprobs=columns["sampler_logprobs"],
                advantages=columns["advantages"],
                extras=self._tensors(pack.extras),
                start_logprobs=start if "start_logprobs" in loss.needs else None,
                reference_logprobs=reference,
                entropy=entropy,
            )
            losses, metrics = _apply(loss, logprobs, batch)
            share = (losses * columns["weights"]).sum()
            (share * self._spec.ranks).backward()  # ranks' gradients are averaged; the weights want a sum
            sums.add(share, len(logprobs), metrics)
            if start is not None:
                sums.compare(start - batch.sampler_logprobs, columns["lags"], pack.columns["lags"])
        return sums.totals()

    def optim_step(self, lr: float, max_grad_norm: float | None) -> float:
        self._writer.wait_for_tensors()
        norm = self._optimizer.step(lr, max_grad_norm)
        trim_cache(self._device)
        return norm

    def weight_rms(self) -> float:
        return self._optimizer.weight_rms()

    def peak_memory(self) -> int | None:
        return torch.cuda.max_memory_allocated() if self._settings.gpu else None

    @torch.no_grad()
    def snapshot(self) -> Snapshot | None:
        if (rank := self._settings.rank) >= self._layout.shards:
            return None
        home = self._device if self._settings.uses_ipc else torch.device("cpu")
        return Snapshot(self._layout, lambda name: self._shard(self._masters[name]), home, rank)

    def offload(self) -> None:
        self._writer.wait_for_tensors()
        self._cpu_offload.offload(self._held())

    def restore(self) -> None:
        self._cpu_offload.fetch()

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def save(self, folder: str) -> None:
        self.begin_save(folder).result()

    def begin_save(self, folder: str) -> Future[list[Path]]:
        """The next forward and backward passes may run meanwhile. The update waits for a copy to be made."""
        return self._writer.begin(self._state(), folder)

    @property
    def seconds_waited_for_saves(self) -> float:
        return self._writer.seconds_waited

    def load(self, folder: str) -> None:
        checkpointing.load(self._state(), folder)
        _require_nothing_lost(folder, self._optimizer.masters)

    def export(self, folder: str) -> None:
        self._exporter.export(self._readers(), Path(folder))

    def close(self) -> None:
        dist.destroy_process_group()

    def _score_reference(self, pack: Pack) -> Tensor:
        if self._reference:
            return _score(self._reference, pack, replay=False)
        model = self._logprob_model.model
        with lora_replaced(model, self._given_adapter) if self._given_adapter else lora_disabled(model):
            return _score(self._logprob_model, pack, replay=False)

    def _readers(self) -> Readers:
        return {name: partial(self._gather, master) for name, master in self._optimizer.masters.items()}

    def _held(self) -> Iterator[Tensor]:
        for logprob_model in filter(None, (self._logprob_model, self._reference)):
            _reshard(logprob_model)
            yield from logprob_model.parameters()
        yield from self._given_adapter.values()
        yield from self._optimizer.tensors()

    def _state(self) -> dict[str, Any]:
        """The live tensors, which loading fills in place."""
        read = self._cpu_offload.readable
        masters, states = self._optimizer.masters.items(), self._optimizer.state.items()
        return {
            "model": {name: read(master) for name, master in masters},
            "optimizer": {name: {kind: read(each) for kind, each in state.items()} for name, state in states},
        }

    def _warm_up(self) -> None:
        """Compile now, while the engines are starting too, and for packs of the size that will come."""
        count = max(2, self.path.token_budget // 170)
        sequences = np.random.default_rng(0).integers(1, 50, (count, 211), np.int32)
        sequences[:, :50] = 1
        columns = {"temperature": np.ones(161, np.float32)}
        pack = self.path.pack([Datum(each, np.arange(211) >= 50, columns) for each in sequences], 1)[0][0]
        self._logprob_model(pack)[0].sum().backward()
        self._optimizer.zero_grad()

    def _gather(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor) and self._spec.ranks > 1:
            return tensor.full_tensor()
        return self._shard(tensor)

    def _shard(self, tensor: Tensor) -> Tensor:
        return local(self._cpu_offload.readable(tensor))

    def _tensors(self, arrays: dict[str, Array]) -> dict[str, Tensor]:
        return {name: to_device(array, self._device) for name, array in arrays.items()}


def _plain_budget(model: Any, settings: TrainerSettings) -> int:
    """The plain path holds several copies of a pack's logits, for which placement has left no room."""
    if settings.spec.token_budget or not settings.gpu:
        return settings.token_budget
    shape = shape_of(loading.skeleton(model.config, torch.float32, settings.spec.options))
    kept = shape.activations(recompute=settings.activation_checkpointing)
    return settings.token_budget * kept // (kept + PLAIN_LOGIT_COPIES * shape.vocabulary)


def _require_nothing_lost(folder: str, loaded: Container[str]) -> None:
    """Raises RunError if the checkpoint holds trained weights besides those that were `loaded`."""
    saved, fault = checkpointing.saved_names(folder), f"the checkpoint in {folder}"
    names = [name.removeprefix("model.") for name in saved if name.startswith("model.")]
    left = [name for name in names if name not in loaded]
    if adapted := [name for name in left if name.startswith(PREFIX) and not is_in_tower(name)]:
        raise RunError(f"{fault} also adapts {first_few(adapted)}, which would be lost")
    # Older checkpoints also hold a tower that was never updated. Adam's step count tells them apart.
    if states := {name: {"step": torch.zeros(())} for name in left if not name.startswith(PREFIX)}:
        checkpointing.load({"optimizer": states}, folder)
        if any(state["step"] for state in states.values()):
            raise RunError(f"{fault} has a trained vision tower, which would be lost; pass --train-vision")


def _join_ranks(settings: TrainerSettings, device: torch.device) -> Any:
    place = settings.rendezvous
    store = dist.TCPStore(
        place.host,
        place.port,
        is_master=settings.rank == 0,
        timeout=TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=place.socket,
    )
    if settings.gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if settings.gpu else "gloo",
        store=dist.PrefixStore("fsdp", store),
        rank=settings.rank,
        world_size=settings.spec.ranks,
        timeout=TIMEOUT,
    )
    return store


@torch.no_grad()
def _score(logprob_model: Any, pack: Pack, *, replay: bool = True) -> Tensor:
    logprobs: Tensor = logprob_model(pack, replay=replay)[0]
    _reshard(logprob_model)
    return logprobs


def _reshard(logprob_model: Any) -> None:
    """FSDP frees gathered weights only in a backward pass. If kept, they would miss the next update."""
    for module in logprob_model.modules():
        if hasattr(module, "reshard"):
            module.reshard()


def _apply(loss: Loss, logprobs: Tensor, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
    result = loss.function(logprobs, batch)
    losses, metrics = result if isinstance(result, tuple) else (result, {})
    for name, values in {"the loss": losses, **metrics}.items():
        if getattr(values, "shape", None) != logprobs.shape:
            raise ValueError(f"{name} must have a value for each token: the runtime does the reduction")
    return losses, metrics
