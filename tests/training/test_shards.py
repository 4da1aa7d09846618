"""Loading, publishing, saving and exporting when each rank holds only its own rows."""

import threading

import pytest
import torch

from asyncrl.losses import ppo
from asyncrl.training import checkpointing, export
from tests.helpers.parity import assert_same_tensors, stored_tensors
from tests.helpers.snapshots import as_bytes, assemble
from tests.helpers.tiny_models import load
from tests.helpers.trainers import on_ranks, packs_for, trainer_for

SLOW = pytest.mark.slow


def step(trainer, rank=0, ranks=1):
    trainer.forward_backward(packs_for("uneven", 40, rank, ranks), ppo())
    return trainer.optim_step(1e-3, 0.1)


def train_and_store(rank, places, ranks, shards, model, out):
    export.MIN_FILE_BYTES = 1
    settings = {"rank": rank, "ranks": ranks, "shards": shards, "threads": 1}
    with trainer_for(model, rendezvous=next(places), **settings) as trainer:
        trainer.export(str(out / "loaded"))
        norms = [step(trainer, rank, ranks)]
        saving = trainer.begin_save(str(out / "checkpoint"))
        norms += [step(trainer, rank, ranks), step(trainer, rank, ranks)]
        files, snapshot = saving.result(), trainer.snapshot()
        trainer.export(str(out / "trained"))
        trainer.load(str(out / "from one rank"))
        resumed = step(trainer, rank, ranks)
    return {"norms": norms, "resumed": resumed, "files": files, "snapshot": snapshot and as_bytes(snapshot)}


@pytest.fixture(
    scope="module",
    params=[
        ("llama", 2, 2),
        pytest.param(("qwen3_moe", 3, 3), marks=SLOW),
        pytest.param(("qwen3", 4, 2), marks=SLOW),
    ],
    ids=lambda each: "{}, {} ranks, {} shards".format(*each),
)
def stored(request, tiny, tmp_path_factory):
    architecture, ranks, shards = request.param
    model, out = tiny(architecture), tmp_path_factory.mktemp("shards")
    with trainer_for(model) as trainer:
        norms = [step(trainer)]
        trainer.save(str(out / "from one rank"))
        norms += [step(trainer), step(trainer)]
    return model, out, shards, norms, on_ranks(ranks, train_and_store, ranks, shards, model, out)


def test_shards_load_and_train_as_the_whole_model_does(stored):
    model, out, _, norms, ranks = stored
    assert_same_tensors(out / "loaded", model)
    assert [rank["norms"] for rank in ranks] == [pytest.approx(norms, rel=1e-3)] * len(ranks)


def test_each_rank_publishes_only_its_share_and_together_they_give_the_export(stored):
    _, out, shards, _, ranks = stored
    snapshots = [rank["snapshot"] for rank in ranks if rank["snapshot"]]
    exported = {name: parameter.data for name, parameter in load(out / "trained").named_parameters()}
    torch.testing.assert_close(assemble(snapshots), exported, atol=0, rtol=0)
    sizes = [sum(map(len, buckets)) for _, buckets in snapshots]
    assert len(sizes) == shards
    assert max(sizes) < 1.5 * sum(sizes) / shards


def test_ranks_export_files_of_their_own(stored):
    model, out, *_ = stored
    assert len(list((out / "trained").glob("model-*-of-*.safetensors"))) > 1
    assert stored_tensors(out / "trained").keys() == stored_tensors(model).keys()


def test_a_checkpoint_resumes_on_another_number_of_ranks(stored):
    model, out, shards, norms, ranks = stored
    assert [len(rank["files"]) for rank in ranks] == [1] * shards + [0] * (len(ranks) - shards)
    assert {path for rank in ranks for path in rank["files"]} == set((out / "checkpoint").glob("*.distcp"))
    assert ranks[0]["resumed"] == pytest.approx(norms[1], rel=1e-3)
    with trainer_for(model) as trainer:
        trainer.load(str(out / "checkpoint"))
        assert [step(trainer), step(trainer)] == pytest.approx(norms[1:], rel=1e-3)


@pytest.mark.parametrize("has_room", [True, False])
def test_training_goes_on_during_a_save_and_does_not_reach_it(tiny, tmp_path, monkeypatch, has_room):
    """Without room for a copy in CPU memory, the update waits for the disk."""
    write, may_write = checkpointing.dcp.FileSystemWriter.write_data, threading.Event()
    monkeypatch.setattr(checkpointing, "available_bytes", lambda: has_room << 40)
    monkeypatch.setattr(
        checkpointing.dcp.FileSystemWriter, "write_data", lambda *given: may_write.wait() and write(*given)
    )
    with trainer_for(tiny()) as trainer:
        step(trainer)
        saving = trainer.begin_save(str(tmp_path))
        if not has_room:
            threading.Timer(1, may_write.set).start()
        expected = [step(trainer), step(trainer)]
        assert may_write.is_set() != has_room
        may_write.set()
        assert (len(saving.result()) == 1) == has_room  # torch holds all of a file in memory
        trainer.load(str(tmp_path))
        assert [step(trainer), step(trainer)] == pytest.approx(expected)
