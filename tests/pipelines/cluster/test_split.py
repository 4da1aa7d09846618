from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl import ConfigError, Lora
from asyncrl.actors import Generator, Learner
from asyncrl.models.hub import read_shape
from asyncrl.pipelines.cluster import ray_cluster
from asyncrl.pipelines.cluster.breakdown import Breakdown
from asyncrl.pipelines.cluster.memory_estimate import GIB, TooLarge
from asyncrl.pipelines.cluster.placement import Hardware, TooFewGpus, place
from asyncrl.pipelines.cluster.workload import BatchShape
from tests.helpers.published_shapes import write_config

USUAL = BatchShape()


def nodes(parallel=None, replicas=None, engine="auto", options=(), most=None, **learner):
    options = dict(options) | ({"tensor_parallel_size": parallel} if parallel else {})
    generator = Generator("m", replicas=replicas, engine=engine, options=options, max_replicas=most)
    return generator, Learner("m", **learner)


@pytest.fixture
def placed(published):
    def get(name, gpus, gib=80, node=8, batch=USUAL, **chosen):
        shape, hardware = published(name, chosen.get("lora"))[1], Hardware(16, gpus, int(gib * GIB), node)
        return place(*nodes(**chosen), 0, shape, hardware, batch.longest, batch=batch)

    return get


def counts(placement):
    return placement.learners, placement.generators, placement.tensor_parallel


@pytest.mark.parametrize(
    ("name", "gpus", "chosen", "expected"),
    [
        ("1.5B", 2, {}, (1, 1, 1)),
        ("1.5B", 8, {}, (2, 6, 1)),
        ("7B", 8, {}, (4, 4, 1)),
        ("7B", 8, {"lora": Lora()}, (2, 6, 1)),
        ("32B", 32, {}, (16, 8, 2)),
        ("32B", 2, {"lora": Lora()}, (1, 1, 1)),  # two GPUs for the engine would leave none
        ("235B", 256, {}, (128, 16, 8)),
        ("1.5B", 512, {}, (64, 448, 1)),  # a batch has 64 groups
        ("1.5B", 8, {"ranks": 1}, (1, 7, 1)),
        ("1.5B", 8, {"replicas": 3}, (5, 3, 1)),
        ("1.5B", 8, {"replicas": 2, "most": 6}, (2, 2, 1)),
        ("1.5B", 8, {"most": 3}, (2, 3, 1)),
        ("1.5B", 8, {"parallel": 4}, (4, 1, 4)),
        ("1.5B", 8, {"shards": 3}, (3, 5, 1)),
        ("1.5B", 8, {"ranks": 1, "replicas": 1}, (1, 1, 1)),
        ("32B", 32, {"parallel": 1}, (16, 16, 1)),
        ("32B", 32, {"engine": "transformers"}, (16, 16, 1)),
        ("32B", 32, {"replicas": 4}, (24, 4, 2)),
    ],
)
def test_the_split_follows_the_model_and_what_was_given(placed, name, gpus, chosen, expected):
    assert counts(placed(name, gpus, **chosen)) == expected


def test_a_copy_of_the_model_takes_the_fewest_nodes_that_hold_it(placed):
    assert placed("8B", 64).shards == 8
    assert placed("32B", 256).shards == 16
    assert placed("32B", 32).shards is None
    assert placed("8B", 64, shards=16).shards is None
    assert placed("1.5B", 8, node=1).shards is None
    assert placed("8B", 64).trainer_settings(Learner("m"), 0, 0).spec.ranks == 16


def test_padded_experts_count_in_full(published):
    shape = published("235B")[1]
    assert shape.shard(1) == shape.parameters
    assert shape.shard(96) > 0.95 * shape.shard(64)
    assert shape.shard(256) > 0.95 * shape.shard(128)


def test_an_engine_divides_the_heads_of_every_layer(tmp_path):
    per_layer = {"1": {"num_key_value_heads": 2}}
    folder = write_config(
        tmp_path, "8B", model_type="gemma4_text", num_hidden_layers=2, per_layer_config=per_layer
    )
    assert read_shape(folder, {}).kv_heads == 2


def test_the_engine_is_told_its_gpus(placed):
    generator, learner = nodes()
    assert placed("32B", 32).engine_settings(generator, learner).spec.options == {"tensor_parallel_size": 2}
    on_cpus = placed("1.5B", 0, parallel=1)
    assert on_cpus.engine_settings(*nodes(parallel=1)).spec.options == {}
    assert on_cpus.engine == "transformers"


def test_weights_arrive_on_the_gpu_only_beside_an_ample_cache(placed, published):
    on_gpu, on_cpu = placed("7B", 8), placed("7B", 8, engine="transformers")
    assert on_gpu.receives_on_gpu
    assert on_cpu.cache_bytes - on_gpu.cache_bytes == 2 * published("7B")[1].parameters + GIB // 2
    others = [
        on_cpu,
        placed("7B", 8, lora=Lora()),
        placed("7B", 8, options={"gpu_memory_utilization": 0.9}),
        placed("7B", 8, gib=40),
        placed("32B", 32),
        placed("1.5B", 1),
    ]
    assert not any(each.receives_on_gpu for each in others)


def test_an_engine_that_shrinks_its_weights_is_not_refused_or_starved(placed):
    for gib in (40, 66):  # less than the weights in bf16, and barely more
        placement = placed("32B", 32, gib, options={"quantization": "fp8"})
        assert (placement.tensor_parallel, placement.cache_bytes) == (1, None)


def test_the_measured_placements_on_one_gpu_are_chosen(placed):
    long = placed("1.5B", 1, 79, batch=BatchShape(4, 2048, 2048))
    assert (long.generators, long.token_budget, long.activation_checkpointing) == (1, 5632, False)
    longer = placed("7B", 1, 79, batch=BatchShape(2, 14336, 2048), lora=Lora())
    assert (longer.generators, longer.activation_checkpointing, longer.takes_turns) == (1, True, False)
    small = placed("1.5B", 1, 24e9 / GIB, offload_optimizer=True)
    assert (small.takes_turns, small.activation_checkpointing) == (True, False)


@pytest.mark.parametrize(
    ("name", "gpus", "chosen", "kind", "cause"),
    [
        ("32B", 8, {}, TooFewGpus, r"not fit on 8 GPUs, and would on 16: with 7 ranks, the learner needs"),
        ("235B", 8, {}, TooFewGpus, "would on 136: an engine of 4 GPUs needs"),
        ("7B", 8, {"ranks": 1}, TooLarge, "with 1 rank, .* try more --learners"),
        ("235B", 256, {"parallel": 1}, TooLarge, "an engine of 1 GPU needs .* larger --tensor-parallel"),
        ("235B", 256, {"gib": 40}, TooLarge, "an engine of 8 GPUs needs .*; try larger GPUs$"),
        ("235B", 256, {"shards": 8}, TooLarge, "try more --shards"),
        ("32B", 32, {"parallel": 16}, TooFewGpus, "each on one node"),
        ("7B", 16, {"parallel": 8}, ConfigError, "28 attention heads"),
        ("1.5B", 8, {"parallel": 3}, ConfigError, "2 key heads"),
        ("1.5B", 8, {"options": {"tensor_parallel_size": "2"}}, ConfigError, "must be a whole number"),
        ("1.5B", 8, {"ranks": 4, "shards": 3}, ConfigError, "3 shards do not divide 4 ranks"),
    ],
)
def test_a_refusal_is_one_line_that_names_the_cause(placed, name, gpus, chosen, kind, cause):
    with pytest.raises(kind, match=cause) as caught:
        placed(name, gpus, **chosen)
    assert "\n" not in str(caught.value)


def test_a_sequence_that_cannot_fit_is_warned_of(published):
    def risk(completion):
        shape, batch, hardware = (
            published("32B")[1],
            BatchShape(completion=completion),
            Hardware(16, 10, 80 * GIB, 10),
        )
        placement = place(*nodes(), 0, shape, hardware, batch.longest, batch=batch)
        return Breakdown(placement, *nodes(), shape, hardware, batch).risk()

    assert risk(512) is None
    assert "may have 40960 tokens, and the learner's memory holds about" in risk(10**6)


def test_engines_are_counted_node_by_node(monkeypatch, published):
    resources = [{"CPU": 4}, {"CPU": 16, "GPU": 3}, {"CPU": 16, "GPU": 4}, {"CPU": 16, "GPU": 3}]
    alive = [{"Alive": True, "Resources": each, "Labels": {}} for each in resources]
    monkeypatch.setattr(ray_cluster.ray, "nodes", lambda: [*alive, {"Alive": False, "Resources": {"GPU": 8}}])
    monkeypatch.setattr(ray_cluster.ray, "remote", lambda function: mock.Mock())
    monkeypatch.setattr(ray_cluster.ray, "get", lambda task: 80 * GIB)
    hardware = ray_cluster.survey()
    assert (hardware.cores, hardware.gpus, hardware.nodes) == (16, 10, [4, 3, 3])
    assert counts(place(*nodes(parallel=2, ranks=4), 0, published("7B")[1], hardware)) == (4, 2, 2)


any_run = given(
    name=st.sampled_from(["1.5B", "7B", "32B"]),
    hardware=st.builds(
        Hardware,
        st.just(16),
        st.integers(3, 96),
        st.sampled_from([23 * GIB, 40 * GIB, 80 * GIB, 140 * GIB]),
        st.sampled_from([1, 4, 6, 8]),
    ),
    stage_gpus=st.integers(0, 1),
    completion=st.sampled_from([16, 512, 16384]),
    chosen=st.fixed_dictionaries(
        {},
        optional={
            "ranks": st.sampled_from([2, 4, 16]),
            "shards": st.sampled_from([1, 2]),
            "replicas": st.sampled_from([1, 3]),
            "parallel": st.sampled_from([1, 2]),
            "token_budget": st.sampled_from([64, 4096]),
            "activation_checkpointing": st.booleans(),
            "lora": st.just(Lora()),
        },
    ),
)


@pytest.mark.parametrize("examples", [25, pytest.param(150, marks=pytest.mark.slow)])
def test_any_split_fits_and_keeps_what_was_given(published, examples):
    settings(max_examples=examples)(any_run(check_split))(published)


def check_split(published, name, hardware, stage_gpus, completion, chosen):
    shape, batch = published(name, chosen.get("lora"))[1], BatchShape(completion=completion)
    generator, learner = nodes(**chosen)

    def on(hardware):
        return place(generator, learner, stage_gpus, shape, hardware, batch.longest, batch=batch)

    try:
        placement = on(hardware)
    except TooLarge:
        with pytest.raises(ConfigError):
            on(hardware.grown_to(2 * hardware.gpus))
        return
    except TooFewGpus as error:
        assert error.needed > hardware.gpus
        if "would on" not in str(error):
            return
        placement = on(hardware := hardware.grown_to(error.needed))
    ranks, engines, parallel = counts(placement)
    found = {
        "ranks": ranks,
        "shards": placement.shards or ranks,
        "replicas": engines,
        "parallel": parallel,
        "token_budget": placement.token_budget,
        "activation_checkpointing": placement.activation_checkpointing,
        "lora": learner.lora,
    }
    assert found | chosen == found
    assert engines >= 1
    assert ranks + engines * parallel + stage_gpus <= hardware.gpus
    assert ranks % found["shards"] == 0
    assert shape.heads % parallel == 0
    assert parallel <= hardware.gpus_per_node
    breakdown = Breakdown(placement, generator, learner, shape, hardware, batch)
    for process in (breakdown.rank(), breakdown.engine()):
        assert sum(process.gpu.values()) <= hardware.gpu_bytes


def test_the_learner_is_planned_only_on_nodes_that_are_not_spot(published):
    def on(name, lasting, **chosen):
        spot = (8, 8, 8)
        hardware = Hardware(16, 24 + lasting, 80 * GIB, 8, (*spot, lasting), spot)
        return counts(place(*nodes(**chosen), 0, published(name, None)[1], hardware))

    assert on("1.5B", 2) == (2, 24, 1)
    assert on("1.5B", 2, replicas=4) == (2, 4, 1)
    with pytest.raises(TooFewGpus, match="2 more GPUs must be on nodes that are not labelled spot"):
        on("1.5B", 2, ranks=4)
    with pytest.raises(TooFewGpus, match="with 1 rank, the learner needs"):
        on("7B", 1)
