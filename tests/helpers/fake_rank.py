"""One learner rank of any size, on fake tensors in a fake process group, with its memory tracked.

The model, the packing, flash attention, the chunked head and the optimizer are the learner's own. Nothing is
compiled, and no weights are read.
"""

from contextlib import ExitStack
from copy import copy
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from asyncrl.config.learner import needs_reference, objective
from asyncrl.models import loading
from asyncrl.models.lora import attach_lora, lora_tensors
from asyncrl.training import logprobs, sharding
from asyncrl.training.fsdp import FsdpTrainer
from asyncrl.training.logprobs import LogprobModel
from asyncrl.training.optimizer import Adam, Optimizer, local
from asyncrl.training.packing import Datum, pack_for_ranks

CPU = torch.device("cpu")


class _ScalarsAreOne(TorchDispatchMode):
    """A fake tensor has no value to read, and no size depends on the loss or the gradient's norm."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            return 1.0 if args[0].is_floating_point() else 1
        return function(*args, **kwargs or {})


class _Tracker(MemTracker):
    """Keeps only the total. Statistics for each module would allow only one forward pass."""

    def __init__(self):
        super().__init__()
        self._mod_tracker = mock.MagicMock(is_bw=False)


def _untracked(function):
    def call(*args, **kwargs):
        with _disable_current_modes():
            return function(*args, **kwargs)

    return call


class _Rank(FsdpTrainer):
    def __init__(self, settings, mesh, skeletons):
        self._settings, self._spec, self._device = settings, settings.spec, CPU
        self._logprob_model, *rest = (_shard(each, settings, mesh) for each in skeletons)
        self._reference = rest[0].requires_grad_(False) if rest else None
        model = self._logprob_model.model
        masters = lora_tensors(model) or loading.text_parameters(model)
        self._optimizer = Optimizer(masters, Adam(self._spec.betas, 0.0), offload=False)

    def held(self):
        for model in filter(None, (self._logprob_model, self._reference)):
            yield from map(local, (*model.parameters(), *model.buffers()))
        yield from map(local, self._optimizer.tensors())


def _skeleton(spec):
    model = loading.skeleton(spec.model, torch.bfloat16 if spec.lora else torch.float32, {})
    wrapper = LogprobModel(model)
    if spec.lora:
        attach_lora(model, spec.lora, torch.float32)
    wrapper.take_path(fast=True)
    return wrapper


def _shard(wrapper, settings, mesh):
    """As `load_sharded` does, with fake tensors in place of the files'."""
    fakes = {}
    for module in wrapper.modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and tensor not in fakes:
                    fake = torch.empty(tensor.shape, dtype=tensor.dtype)
                    is_parameter = table is module._parameters
                    fakes[tensor] = torch.nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake
                table[name] = fakes.get(tensor)
    options = {
        "mesh": mesh,
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False),
        "ignored_params": set(lora_tensors(wrapper.model).values()),
    }
    reshard = settings.spec.ranks > 1 or settings.activation_checkpointing
    for block in sharding._blocks(wrapper):
        fully_shard(block, reshard_after_forward=reshard, **options)
    fully_shard(wrapper, **options)
    sharding.wrap_forwards(wrapper, compiled=False, recomputed=settings.activation_checkpointing)
    return wrapper


def full_pack(budget, prompt=0):
    """Returns the fullest pack of sequences that share `prompt` tokens, and add 128 each."""
    columns = dict.fromkeys(
        ("temperature", "weights", "advantages", "sampler_logprobs"), np.ones(128, np.float32)
    ) | {"lags": np.zeros(128, np.int32)}
    mask = np.arange(prompt + 129) > prompt
    count = (budget - prompt) // 128
    data = [Datum(np.int32([0] * prompt + [n + 1] * 129), mask, columns) for n in range(count)]
    [[pack]] = pack_for_ranks(data, budget, 1)
    return pack


def tracked_peak(settings, pack):
    """Returns the most bytes that rank 0's tensors hold in a step of three such packs."""
    spec = settings.spec
    shards = settings.shards or spec.ranks
    skeletons = [_skeleton(spec) for _ in range(1 + (needs_reference(spec) and not spec.lora))]
    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=spec.ranks)
        stack.callback(dist.destroy_process_group)
        sides = {"replicate": spec.ranks // shards} if shards < spec.ranks else {}
        mesh = init_device_mesh("cpu", (*sides.values(), shards), mesh_dim_names=(*sides, "shard"))
        stack.enter_context(mock.patch.object(logprobs, "has_flash", return_value=True))
        # DTensor finds a result's shape on unsharded fake tensors, which a real run never allocates.
        name = "_propagate_tensor_meta_non_cached"
        stack.enter_context(
            mock.patch.object(ShardingPropagator, name, _untracked(getattr(ShardingPropagator, name)))
        )
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(_ScalarsAreOne())
        rank, tracker = _Rank(settings, mesh, skeletons), _Tracker()
        tracker.track_external(*rank.held())
        with tracker:
            rank.forward_backward([pack, *map(copy, [pack] * 2)], objective(spec)[1])
            rank._optimizer.step(1e-6, 1.0)
        return tracker.get_tracker_snapshot("peak")[CPU]["Total"]
