"""One rank of the learner: fp32 master weights under FSDP2, computed in the engine's dtype."""

import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import GenerationConfig

from asyncrl import models
from asyncrl.chat import load_tokenizer
from asyncrl.losses import Loss, MicroBatch
from asyncrl.messages import Array
from asyncrl.training import Totals, TrainerSettings
from asyncrl.training.attention import has_flash, to_device
from asyncrl.training.packing import Datum, Pack, pack_for_ranks
from asyncrl.training.scorer import Scorer
from asyncrl.weights.snapshot import Snapshot, plan_layout

TIMEOUT = timedelta(minutes=30)


class FsdpTrainer:
    def __init__(self, settings: TrainerSettings) -> None:
        self._settings = settings
        self._device = models.claim_device(settings.gpu, settings.threads)
        self._dtype = models.compute_dtype(settings.dtype, self._device)
        self.device = models.locate(self._device)
        self._compiled = (
            has_flash(self._device, self._dtype) if settings.compile is None else settings.compile
        )
        self._store = _join_ranks(settings, self._device)

        self._scorer = self._load()
        self._reference = self._load().requires_grad_(False) if settings.reference else None
        self._masters: dict[str, Any] = dict(self._scorer.model.named_parameters())
        self._layout = plan_layout(models.parameter_shapes(self._scorer.model), self._dtype)
        self._optimizer = torch.optim.AdamW(
            self._masters.values(), betas=settings.betas, weight_decay=settings.weight_decay, fused=True
        )
        if self._compiled:
            self._warm_up()

    def forward(self, packs: Sequence[Pack]) -> list[Array]:
        return [_score(self._scorer, pack).cpu().numpy() for pack in packs]

    def forward_backward(self, packs: Sequence[Pack], loss: Loss) -> Totals:
        total = gap_max = torch.zeros((), device=self._device)
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self._device))
        for pack in packs:
            if self._settings.ranks == 1:  # with nothing to share, cast and hand over once, not for each pack
                self._scorer.set_requires_gradient_sync(pack is packs[-1])
                self._scorer.set_reshard_after_backward(pack is packs[-1])
            reference = _score(self._reference, pack) if "reference_logprobs" in loss.needs else None
            logprobs, entropy = self._scorer(pack, entropy="entropy" in loss.needs)
            if pack.filler:
                (logprobs.sum() * 0).backward()
                continue
            columns = self._tensors(pack.columns)
            batch = MicroBatch(
                boundaries=to_device(pack.boundaries, self._device).long(),
                sampler_logprobs=columns["sampler_logprobs"],
                advantages=columns["advantages"],
                extras=self._tensors(pack.extras),
                # A step makes one update, so it is still at its start.
                start_logprobs=logprobs.detach() if "start_logprobs" in loss.needs else None,
                reference_logprobs=reference,
                entropy=entropy,
            )
            losses, metrics = _apply(loss, logprobs, batch)
            share = (losses * columns["weights"]).sum()
            (share * self._settings.ranks).backward()  # FSDP averages over ranks; the weights want a sum

            gap = (logprobs.detach() - batch.sampler_logprobs).abs()
            total, gap_max = total + share.detach(), gap_max.maximum(gap.max())
            for name, values in (metrics | {"logprob_gap": gap}).items():
                sums[name] += values.detach().sum()
        return Totals(total.item(), gap_max.item(), {name: value.item() for name, value in sums.items()})

    def optim_step(self, lr: float, max_grad_norm: float | None) -> float:
        # The norm is over all ranks, so they all decide alike.
        norm: Any = torch.nn.utils.clip_grad_norm_(self._masters.values(), max_grad_norm or math.inf)
        value: float = norm.full_tensor().item()
        if math.isfinite(value):
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
        self._optimizer.zero_grad()
        return value

    def peak_memory(self) -> int | None:
        return torch.cuda.max_memory_allocated() if self._settings.gpu else None

    @torch.no_grad()
    def snapshot(self) -> Snapshot | None:
        if self._settings.rank == 0:
            return Snapshot(self._layout, self._gather, self._device)
        for name in self._masters:
            self._gather(name)
        return None

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def save(self, folder: str) -> None:
        _on_every_rank(dcp.save, self._state(), folder)

    def load(self, folder: str) -> None:
        _on_every_rank(dcp.load, self._state(), folder)

    @torch.no_grad()
    def export(self, folder: str) -> None:
        """In fp32, which keeps the small updates that bf16 would round away."""
        state = {}
        for name in self._masters:
            whole = self._gather(name)
            if self._settings.rank == 0:
                state[name] = whole.cpu()
        if self._settings.rank != 0:
            return
        model, partial = self._scorer.model, Path(f"{folder}.partial")
        # `save_pretrained` refuses many published generation configs, so that file is written apart.
        generation, model.generation_config = model.generation_config, GenerationConfig()
        model.save_pretrained(partial, state_dict=state)
        model.generation_config = generation
        generation.to_json_file(partial / "generation_config.json")
        load_tokenizer(self._settings.model, self._settings.options).save_pretrained(partial)
        shutil.rmtree(folder, ignore_errors=True)  # of a run that has since been taken further
        partial.rename(folder)

    def close(self) -> None:
        dist.destroy_process_group()

    def _load(self) -> Any:
        settings = self._settings
        scorer = Scorer(models.load_model(settings.model, torch.float32, settings.options))
        mesh = init_device_mesh(self._device.type, (settings.ranks,))
        precision = MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False)
        blocks = scorer.model._no_split_modules or ()
        for module in [module for module in scorer.modules() if type(module).__name__ in blocks]:
            if self._compiled:  # a small model's step is spent in Python, launching kernels
                module.forward = torch.compile(module.forward, dynamic=True)  # type: ignore[method-assign]
            fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=settings.ranks > 1)
        return fully_shard(scorer, mesh=mesh, mp_policy=precision)

    def _state(self) -> dict[str, Any]:
        """The live tensors, which loading fills in place. Adam's are made here if no step has made them."""
        for master in self._masters.values():
            if master not in self._optimizer.state:
                moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
                self._optimizer.state[master] = {"step": torch.zeros((), device=self._device), **moments}
        return {
            "model": {name: master.detach() for name, master in self._masters.items()},
            "optimizer": {
                name: dict(self._optimizer.state[master]) for name, master in self._masters.items()
            },
        }

    def _warm_up(self) -> None:
        """Compile now, while the engines are starting too, and for packs of the size that will come."""
        budget = self._settings.token_budget
        datum = Datum(np.ones(211, np.int32), np.arange(211) >= 50, {"temperature": np.ones(161, np.float32)})
        pack = pack_for_ranks([datum] * max(2, budget // 170), budget, ranks=1)[0][0]
        self._scorer(pack)[0].sum().backward()
        self._optimizer.zero_grad()

    def _gather(self, name: str) -> Tensor:
        master = self._masters[name]
        whole: Tensor = master.to_local() if self._settings.ranks == 1 else master.full_tensor()
        return whole

    def _tensors(self, arrays: dict[str, Array]) -> dict[str, Tensor]:
        return {name: to_device(array, self._device) for name, array in arrays.items()}


def _on_every_rank(operation: Callable[..., Any], state: dict[str, Any], folder: str) -> None:
    try:
        operation(state, checkpoint_id=folder)
    except dcp.CheckpointException as error:  # not an Exception, so it would pass every handler
        raise OSError(f"the checkpoint in {folder} failed: {error}") from None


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
        world_size=settings.ranks,
        timeout=TIMEOUT,
    )
    return store


@torch.no_grad()
def _score(scorer: Any, pack: Pack) -> Tensor:
    logprobs: Tensor = scorer(pack)[0]
    # Only a backward pass lets go of gathered weights. Kept, they would outlive the next update.
    for module in scorer.modules():
        if hasattr(module, "reshard"):
            module.reshard()
    return logprobs


def _apply(loss: Loss, logprobs: Tensor, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
    result = loss.function(logprobs, batch)
    losses, metrics = result if isinstance(result, tuple) else (result, {})
    for name, values in {"the loss": losses, **metrics}.items():
        if getattr(values, "shape", None) != logprobs.shape:
            raise ValueError(f"{name} must have a value for each token: the runtime does the reduction")
    return losses, metrics
