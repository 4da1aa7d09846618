import asyncio
from functools import partial

from hypothesis import given
from hypothesis import strategies as st

from asyncrl.actors.gpu_lock import GpuLock


@given(
    st.lists(st.tuples(st.sampled_from(["sampling", "training"]), st.integers(0, 5)), max_size=20),
    st.integers(0, 8),
)
def test_the_gpu_lock_has_one_holder_and_all_work_gets_it_though_one_job_is_cancelled(jobs, moment):
    busy, holder, ended = [], ["sampling"], []

    async def move(side, onto_gpu):
        assert not busy
        assert holder == [None if onto_gpu else side]
        holder[0] = None
        for _ in range(3):
            await asyncio.sleep(0)
        holder[0] = side if onto_gpu else None

    async def work(lock, side, length):
        async with lock.of(side):
            busy.append(side)
            for _ in range(length):
                await asyncio.sleep(0)
            assert holder == [side]
            assert set(busy) == {side}
            ended.append(busy.pop())

    async def hold(lock):
        async with lock.of("training"):
            await asyncio.Future()

    async def main():
        lock = GpuLock(partial(move, "sampling"), partial(move, "training"), "sampling", enabled=True)
        cancelled = asyncio.create_task(hold(lock))
        working = asyncio.gather(*(work(lock, *job) for job in jobs))
        for _ in range(moment):
            await asyncio.sleep(0)
        cancelled.cancel()
        await working

    asyncio.run(main())
    assert len(ended) == len(jobs)
