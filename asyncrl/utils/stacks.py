"""Stack dumps of this process's asyncio tasks and threads."""

import asyncio
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

DEPTH = 6


def stacks() -> str:
    """Returns the innermost frames of each task and thread. Identical stacks are shown once, with a count."""
    threads = (frame for ident, frame in sys._current_frames().items() if ident != threading.get_ident())
    found = Counter(("thread", _format([*traceback.walk_stack(frame)][::-1])) for frame in threads)
    found += Counter(("task", _format([*_awaiting(task.get_coro())])) for task in asyncio.all_tasks())
    return "".join(f"  {count} {kind}(s) at\n{text}" for (kind, text), count in found.items() if text)


def _awaiting(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await


def _format(frames: list[tuple[FrameType, int]]) -> str:
    innermost = ((frame.f_code, line) for frame, line in frames[-DEPTH:])
    return "".join(f"    {code.co_filename}:{line} in {code.co_name}\n" for code, line in innermost)
