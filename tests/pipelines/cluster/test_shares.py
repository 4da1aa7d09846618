"""The GPUs of stages and frozen models, beside those of the learner and its engines."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl import ConfigError
from asyncrl.actors import Learner, Map, Model
from asyncrl.models.hub import ModelShape
from asyncrl.pipelines.cluster.hardware import Hardware, TooFewGpus
from asyncrl.pipelines.cluster.memory_estimate import GIB
from asyncrl.pipelines.cluster.shares import place_graph
from tests.helpers.runs import pipeline

SMALL = ModelShape(28, 1536, 8960, 256, 151936, 1_540_000_000, heads=12, kv_heads=2)
SEVEN = ModelShape(28, 3584, 18944, 512, 152064, 7_600_000_000, heads=28, kv_heads=4)
LARGE = ModelShape(80, 8192, 29568, 1024, 152064, 72_000_000_000, heads=64, kv_heads=8)


def placed(gpus, *nodes, shape=SEVEN, gib=79):
    stages, models = ([each for each in nodes if isinstance(each, kind)] for kind in (Map, Model))
    graph = pipeline(2, *stages, model="student", generator={"engine": "vllm"})
    shapes = {graph.add(each): shape for each in models}
    return place_graph(graph._graph, SMALL, shapes, Hardware(16, gpus, gib * GIB))[0]


def test_on_one_gpu_a_teacher_shares_it_and_the_student_gets_less_memory():
    alone, shared = placed(1), placed(1, Model("teacher"))
    share = shared.shares["teacher"]
    assert (share.shared_gpus, shared.set_aside) == ((None,), 0)
    assert 2 * SEVEN.parameters + share.cache_bytes < share.gpus * 79 * GIB < 30 * GIB
    assert shared.token_budget < alone.token_budget
    assert shared.cache_bytes < alone.cache_bytes


@pytest.mark.parametrize(("gpus", "shape", "each"), [(2, SEVEN, 1), (8, SEVEN, 1), (8, LARGE, 2)])
def test_with_room_it_takes_the_fewest_whole_gpus_that_hold_it(gpus, shape, each):
    model = Model("teacher")
    placement = placed(gpus, model, shape=shape)
    assert placement.shares["teacher"].gpus == placement.set_aside == each
    assert placement.gpus(Learner("student")) == gpus - each
    options = placement.model_settings(model, placement.shares["teacher"]).spec.options
    assert options.get("tensor_parallel_size", 1) == each


def test_fractions_share_a_gpu_of_their_own_where_one_is_left_for_the_learner():
    placement = placed(2, Model("judge"), Model("user"), Map(print, gpus=0.1, replicas=2))
    assert [share.shared_gpus for share in placement.shares.values()] == [(0, 0), (0,), (0,)]
    assert placement.cache_bytes == placed(1).cache_bytes


def test_without_gpus_it_runs_on_the_cpu_and_takes_its_share_of_the_cores():
    placement = placed(0, Model("teacher", replicas=2))
    assert (placement.shares, placement.threads) == ({}, 4)


@pytest.mark.parametrize(
    ("gpus", "node", "message"),
    [
        (1, Model("teacher", gpus=0.1), r"teacher needs about 2\d\.\d GiB, and gpus=0\.1 gives it 7\.9"),
        (1, Map(print, gpus=0.9), r"once stages and models have their 71\.1 GiB"),
        (8, Model("teacher", gpus=3), "heads of teacher cannot be divided over 3 GPUs"),
        (1, Model("teacher", gpus=1), "stages and models +1"),
        (0, Map(print, gpus=0.5), "stages and models +1"),
    ],
)
def test_what_does_not_fit_is_named(gpus, node, message):
    with pytest.raises(ConfigError, match=message):
        placed(gpus, node)


@given(
    st.integers(1, 4),
    st.lists(
        st.tuples(st.sampled_from([0, 0.01, 0.07, 0.1, 1 / 3, 0.5, 0.7, 1]), st.integers(1, 3)), max_size=4
    ),
)
def test_no_gpu_is_given_out_more_than_once(gpus, asked):
    stages = [Map(print, gpus=each, replicas=count, name=str(n)) for n, (each, count) in enumerate(asked)]
    try:
        placement = placed(gpus, *stages, gib=10_000)
    except ConfigError as error:
        assert sum(each * count for each, count in asked) > (gpus - 1) / 2
        assert isinstance(error, TooFewGpus) or "once stages and models" in str(error)
        return
    held = {
        None: placement.generators * placement.generator_gpus + placement.learners * placement.learner_gpus
    }
    for share in placement.shares.values():
        for index in share.shared_gpus:
            held[index] = held.get(index, 0) + share.gpus
    assert held.pop(None) <= gpus - placement.set_aside + 1e-4
    assert all(each <= 1 + 1e-4 for each in held.values())
    assert placement.set_aside == len(held) + sum(count for each, count in asked if each == 1)
