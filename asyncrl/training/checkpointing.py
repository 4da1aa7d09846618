"""Writes and reads a torch distributed checkpoint. Each rank writes its own shard, in the background."""

import itertools
import pickle
import threading
import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType

from asyncrl.utils.cpu_memory import available_bytes

RANKS_PER_HOST = 8  # at most, which may all copy their shards at once
COPY_THREADS = 4  # most of a copy's time goes to faulting its pages in


class _Planner(dcp.DefaultSavePlanner):
    tensors: dict[Any, Tensor]

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self.tensors.pop(write_item.index)  # so that the copies are freed with their file


class ShardWriter:
    """It uses no collective, so it cannot get in the way of a training step's."""

    def __init__(self, store: Any, rank: int, ranks: int, shards: int) -> None:
        self._store, self._rank, self._shards = store.clone(), rank, shards  # a wait blocks its connection
        self._neighbours = min(ranks, RANKS_PER_HOST)
        self._thread, self._saves = ThreadPoolExecutor(1, "checkpoint"), itertools.count()
        self._released = threading.Event()
        self._released.set()
        self.seconds_waited = 0.0

    def begin(self, state: dict[str, Any], folder: str) -> Future[list[Path]]:
        """The result lists the files written. Call `wait_for_tensors` before changing any tensor."""
        self.wait_for_tensors()
        planner = _Planner()
        planner.set_up_planner(state)
        plan = planner.create_local_plan()
        plan = replace(plan, items=[item for item in plan.items if self._writes(item)])
        planner.tensors = {item.index: planner.lookup_object(item.index) for item in plan.items}
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        self._released = threading.Event()
        return self._thread.submit(self._save, planner, plan, Path(folder), next(self._saves), self._released)

    def wait_for_tensors(self) -> None:
        began = time.monotonic()
        self._released.wait()
        self.seconds_waited += time.monotonic() - began

    def _writes(self, item: WriteItem) -> bool:
        return self._rank < (self._shards if item.type == WriteItemType.SHARD else 1)

    def _save(
        self, planner: _Planner, plan: SavePlan, folder: Path, number: int, released: threading.Event
    ) -> list[Path]:
        writer, written = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0), None
        try:
            size = sum(tensor.nbytes for tensor in planner.tensors.values())
            if 2 * size * self._neighbours < available_bytes():  # or else the next update waits for the disk
                with ThreadPoolExecutor(COPY_THREADS) as threads:
                    copies = list(threads.map(_copy_to_cpu, planner.tensors.values()))
                planner.tensors = dict(zip(planner.tensors, copies, strict=True))
                del copies
                released.set()
            else:
                writer.single_file_per_rank = False  # torch holds a file's tensors until it closes it
            folder.mkdir(parents=True, exist_ok=True)
            *_, named = writer.prepare_global_plan([plan] * (self._rank + 1))  # its place names its files
            written = plan, writer.write_data(named, planner).wait() if plan.items else []
        except Exception as error:  # torch turns a full disk into a RuntimeError
            raise OSError(f"the checkpoint in {folder} failed: {error}") from error
        finally:
            released.set()
            if 0 < self._rank < self._shards:
                self._store.set(f"save/{number}/{self._rank}", pickle.dumps(written))
        if self._rank == 0:
            parts = [written, *(self._take(f"save/{number}/{rank}") for rank in range(1, self._shards))]
            if None in parts:
                raise OSError(f"the checkpoint in {folder} failed on rank {parts.index(None)}")
            plans, results = map(list, zip(*parts, strict=True))
            metadata = create_default_global_save_plan(plans)[1]
            writer.finish(replace(metadata, planner_data=planner.mappings), results)
        return [folder / name for name in {each.storage_data.relative_path for each in written[1]}]

    def _take(self, key: str) -> Any:
        value = pickle.loads(self._store.get(key))
        self._store.delete_key(key)
        return value


def load(state: dict[str, Any], folder: str) -> None:
    """Each rank reads its own rows, however many ranks wrote them.

    A single rank does without collectives. Its first would start NCCL, which needs room on the GPU.
    """
    warnings.filterwarnings("ignore", "torch.distributed is disabled")  # what torch makes of `no_dist`
    try:
        dcp.load(state, checkpoint_id=folder, no_dist=dist.get_world_size() == 1)
    except dcp.CheckpointException as error:  # not an Exception, so it would pass every handler
        raise OSError(f"the checkpoint in {folder} failed: {error}") from None


def saved_names(folder: str) -> list[str]:
    return list(dcp.FileSystemReader(folder).read_metadata().state_dict_metadata)


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    # On a stream of its own, so that it neither waits for the next step's kernels nor delays them.
    with torch.cuda.stream(torch.cuda.Stream(tensor.device)) if tensor.is_cuda else nullcontext():
        return tensor.to("cpu", copy=True)
