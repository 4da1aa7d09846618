"""Measures how long the hardware works: kernel time on a GPU, and otherwise CPU time over all cores."""

import os
import time
from collections import Counter
from typing import Any

import torch

_running: list[Any] = []


def start(_worker: object = None) -> None:
    """vLLM passes its worker, when it is asked to call this in the worker's process."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        _running.append(profile := torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]))
        profile.start()
    else:
        _running.append(time.process_time())


def stop(_worker: object = None) -> dict[str, float]:
    """Returns the seconds of each kernel."""
    begun = _running.pop()
    if not torch.cuda.is_available():
        return {"CPU": (time.process_time() - begun) / len(os.sched_getaffinity(0))}
    torch.cuda.synchronize()
    begun.stop()
    seconds: Counter[str] = Counter()
    for event in begun.profiler.kineto_results.events():  # `key_averages` takes minutes for so many
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            seconds[event.name()[:120]] += event.duration_ns() / 1e9
    return dict(seconds)


def summary(seconds: dict[str, float], tokens: int) -> dict[str, Any]:
    total = sum(seconds.values())
    shares = {name: round(each / total, 4) for name, each in Counter(seconds).most_common(30)}
    return {"device_tokens_per_second": tokens / total, "kernels": shares}
