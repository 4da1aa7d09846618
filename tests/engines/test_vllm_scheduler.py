"""What the scheduler sends and when, over a stand-in for the class that it extends."""

from types import SimpleNamespace

import numpy as np
import pytest

pytestmark = pytest.mark.vllm


class Usual:
    """Gives each request its next token: 1, 2, 3 and so on, with minus that as its logprob."""

    scheduler_config = SimpleNamespace(stream_interval=4)

    def __init__(self):
        self.requests = {}

    def update_from_output(self, scheduled, computed):
        from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

        outputs = []
        for name, request in list(self.requests.items()):
            reason = FinishReason.LENGTH if request.count == request.limit else None
            experts = np.full((1, 1, 1), request.count)
            outputs.append(
                EngineCoreOutput(name, [request.count], finish_reason=reason, routed_experts=experts)
            )
            if reason is not None:
                del self.requests[name]
        return {0: EngineCoreOutputs(outputs=outputs)}


@pytest.fixture
def step():
    from vllm.v1.outputs import LogprobsLists

    from asyncrl.engines.vllm_scheduler import _SendsChunks

    scheduler = type("Scheduler", (_SendsChunks, Usual), {})()

    def take(new=None, limit=99, salt="v0", stop=(), finished=()):
        if new:
            parameters = SimpleNamespace(stop=stop)
            scheduler.requests[new] = SimpleNamespace(
                count=0, limit=limit, cache_salt=salt, sampling_params=parameters
            )
        rows = dict(reversed(scheduler.requests.items()))
        for request in rows.values():
            request.count += 1
        table = LogprobsLists(None, -np.float32([each.count for each in rows.values()])[:, None], None)
        scheduled = SimpleNamespace(
            scheduled_new_reqs=[SimpleNamespace(req_id=new)], finished_req_ids=finished
        )
        computed = SimpleNamespace(logprobs=table, req_id_to_index={name: n for n, name in enumerate(rows)})
        outputs = [
            each
            for sent in scheduler.update_from_output(scheduled, computed).values()
            for each in sent.outputs
        ]
        for each in outputs:
            assert (-each.new_logprobs.logprobs[:, 0]).tolist() == each.new_token_ids
            assert each.routed_experts.ravel().tolist() == each.new_token_ids
        return [(each.request_id, each.new_token_ids) for each in outputs]

    take.scheduler = scheduler
    return take


def test_the_first_and_last_tokens_are_sent_at_once_and_the_others_in_chunks(step):
    sent = [step("a", limit=7), *(step() for _ in range(6))]
    assert sent == [[("a", [1])], [], [], [], [("a", [2, 3, 4, 5])], [], [("a", [6, 7])]]
    step(finished=["a"])
    assert not step.scheduler._chunks


def test_a_request_with_stop_strings_gets_each_token_at_once(step):
    assert [step("a", stop=["x"]), step(), step()] == [[("a", [n])] for n in (1, 2, 3)]


def test_older_tokens_are_sent_before_the_first_of_a_new_version(step):
    step("a")
    assert step("b") == [("b", [1])]
    assert step("c", salt="v1", limit=1) == [("a", [2]), ("c", [1])]


class Admits:
    """Starts every waiting request that has room, with a prefill of one step, unless it is throttled."""

    max_num_running_reqs = 40

    def __init__(self, running):
        self.running, self.waiting = [SimpleNamespace(is_prefill_chunk=False)] * running, []

    def schedule(self, throttle_prefills):
        count = 0 if throttle_prefills else min(len(self.waiting), 40 - len(self.running))
        self.running += [SimpleNamespace(is_prefill_chunk=False)] * count
        del self.waiting[:count]
        return SimpleNamespace(
            total_num_scheduled_tokens=len(self.running) + count + 2,
            num_scheduled_tokens=self.running,
            scheduled_spec_decode_tokens={"a": [7, 7]},
        )


@pytest.mark.parametrize(("running", "arriving", "steps"), [(0, 1, 1), (20, 6, 1), (20, 5, 17), (36, 99, 17)])
def test_requests_wait_for_others_unless_they_are_a_quarter_of_those_running(running, arriving, steps):
    from asyncrl.engines.vllm_scheduler import _BatchesPrefills

    scheduler = type("Scheduler", (_BatchesPrefills, Admits), {})(running)

    def steps_to_start(count):
        scheduler.waiting += [None] * count
        before = len(scheduler.running)
        return next(n for n in range(1, 99) if len(scheduler.schedule().num_scheduled_tokens) > before)

    assert [steps_to_start(1), steps_to_start(arriving)] == [1, steps]
