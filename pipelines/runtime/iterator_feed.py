"""An iterator cannot leave the driver, so the driver draws its rows, a little ahead of the leases."""

import asyncio
import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from asyncrl.actors.buffer import BufferActor
from asyncrl.actors.peers import PeerLost
from asyncrl.data import Source
from asyncrl.data.sources import RowIterator, checksum, iterators_of
from asyncrl.errors import RunError, require
from asyncrl.scheduling.state import SchedulerState
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.utils.tasks import until_cancelled
from asyncrl.utils.user_code import explain, in_thread

_ROUND_SECONDS = 0.05  # a slow iterator's rows are handed over as they come


async def catch_up(sources: Sequence[Source], checkpoint: Checkpoint | None) -> None:
    """Draws again the rows that had been drawn at the checkpoint. The iterator must repeat them."""
    iterators = iterators_of(sources)
    if not iterators or not checkpoint:
        return
    saved = SchedulerState.decode(checkpoint.scheduler_state.read_bytes())
    for name, count in saved.drawn.items():
        await _draw(name, iterators[name], count + 1)
        given = len(iterators[name].rows)
        require(given >= count, f"the iterator of {name} ended after {given} rows, and the run had {count}")
        found = await asyncio.to_thread(checksum, itertools.islice(iterators[name].rows, count))
        fault = f"the iterator of {name} gives other rows than the {count} that the run took from it"
        require(found == saved.checksums.get(name, found), f"{fault}; seed it, or choose another --out")


async def feed(name: str, iterator: RowIterator, buffer: BufferActor) -> NoReturn:
    with suppress(PeerLost):  # the driver notices that by itself
        while not iterator.ended:
            await _draw(name, iterator, await buffer.rows_wanted(name), _ROUND_SECONDS)
            await buffer.rows_added(name, False)
        await buffer.rows_added(name, True)
    await until_cancelled()


async def _draw(name: str, iterator: RowIterator, total: int, seconds: float = float("inf")) -> None:
    try:
        await in_thread(iterator.draw, total, seconds)
    except Exception as error:
        raise RunError(f"the iterator of {name} failed: {explain(error)}") from None
