import asyncio
import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from asyncrl.utils.queues import Queue


class QueueMachine(RuleBasedStateMachine):
    """Producers and consumers that come, wait and give up. The oracle is one list of all that is owed."""

    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.numbers = itertools.count()
        self.owed = []
        self.puts = {}
        self.takes = []

    @initialize(capacity=st.integers(1, 4))
    def begin(self, capacity):
        self.queue, self.capacity = Queue(capacity), capacity

    @rule(count=st.integers(0, 6))
    def put(self, count):
        items = [next(self.numbers) for _ in range(count)]
        self.owed += items
        self.puts[self.loop.create_task(self.queue.put(items))] = items

    @rule(limit=st.integers(1, 5))
    def take(self, limit):
        async def consume():
            taken = await self.queue.take(limit)
            assert 1 <= len(taken) <= limit
            assert taken == self.owed[: len(taken)], "lost, repeated or out of order"
            del self.owed[: len(taken)]

        self.takes.append(self.loop.create_task(consume()))

    @rule(pick=st.integers(0, 100))
    def a_consumer_times_out(self, pick):
        if self.takes:
            self.takes.pop(pick % len(self.takes)).cancel()

    @rule(pick=st.integers(0, 100))
    def a_producer_times_out(self, pick):
        if self.puts:
            task = list(self.puts)[pick % len(self.puts)]
            never_added = set(self.puts.pop(task)) - set(self.owed[: self.capacity])
            self.owed = [item for item in self.owed if item not in never_added]
            task.cancel()

    @invariant()
    def waits_only_when_it_must(self):
        for _ in range(30):
            self.loop.run_until_complete(asyncio.sleep(0))
        for task in self.takes:
            assert not task.done() or task.result() is None
        self.takes = [task for task in self.takes if not task.done()]
        self.puts = {task: items for task, items in self.puts.items() if not task.done()}
        assert len(self.queue) == min(len(self.owed), self.capacity)
        assert not (self.takes and self.owed)
        assert bool(self.puts) == (len(self.owed) > self.capacity)

    def teardown(self):
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.loop.run_until_complete(asyncio.sleep(0))
        self.loop.close()


def test_the_queue_is_bounded_fair_and_loses_nothing():
    run_state_machine_as_test(QueueMachine, settings=settings(max_examples=100, stateful_step_count=30))
