"""Takes the generator's place in supervised training: it tokenizes leased rows, and samples nothing."""

import asyncio
from typing import Any, NoReturn

from msgspec import structs

from asyncrl.actors.generator import GeneratorActor
from asyncrl.types import Group
from asyncrl.utils.queues import Queue
from asyncrl.utils.tasks import gather_or_cancel
from asyncrl.wire import GroupResult

HELD_OUT_AT_ONCE = 256  # rows


class TokenizerActor(GeneratorActor):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._held_out = Queue[tuple[GroupResult, Group]](HELD_OUT_AT_ONCE)
        self._in_order = asyncio.Lock()

    async def run(self) -> None:
        await gather_or_cancel(super().run(), self._score_held_out())

    async def _deliver(self, lease_id: int) -> None:
        """In the order of the leases, so that a batch's rows do not depend on timing."""
        async with self._in_order:
            result, group = await self._rollouts[lease_id].result()
            del self._rollouts[lease_id]
            if result.lease.evaluation and result.verdict == "finished":
                await self._held_out.put([(result, group)])
            else:
                await self._router.send(result, group)

    async def _score_held_out(self) -> NoReturn:
        """The learner holds the version under evaluation, since no batch is released meanwhile."""
        while True:
            pairs = await self._held_out.take(HELD_OUT_AT_ONCE)
            results = [result.holding(group) for result, group in pairs]
            losses = await self._peers.learners[0].held_out(results)
            for (result, group), loss in zip(pairs, losses, strict=True):
                scored = structs.replace(group.trajectories[0], info={"loss": loss})
                await self._router.send(result, structs.replace(group, trajectories=(scored,)))
