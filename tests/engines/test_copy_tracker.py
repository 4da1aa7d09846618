import torch

from asyncrl.engines.copy_tracker import CopyTracker


def test_only_what_reaches_real_memory_is_taken():
    names = ("copied", "half", "converted", "deferred", "skipped", "only read", "into meta")
    bucket, weight, placeholder = (
        torch.rand(len(names), 2, 2),
        torch.zeros(2, 2),
        torch.empty(2, 2, device="meta"),
    )
    with CopyTracker() as tracker:
        given = dict(tracker.watch(zip(names, bucket, strict=True)))
        placeholder.copy_(given["deferred"])
        weight.copy_(given["copied"])
        weight[0].copy_(given["half"].narrow(0, 1, 1)[0])
        weight.data.copy_(-given["converted"].double().exp())
        weight.copy_(given["deferred"])
        given["only read"].sum()
        placeholder.copy_(given["into meta"].T.contiguous())
    assert list(tracker.left) == ["skipped", "only read", "into meta"]
