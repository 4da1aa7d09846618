import pytest

from asyncrl import ConfigError, Lora, SingleTurn
from asyncrl.actors import Generator, Learner
from asyncrl.models.hub import ModelShape, read_shape
from asyncrl.pipelines.cluster.memory_estimate import GIB
from asyncrl.pipelines.cluster.placement import Hardware, place
from tests.helpers.tiny_models import load

SMALL = ModelShape(layers=24, hidden=896, inner=4864, kv_width=128, vocabulary=151936, parameters=494_000_000)
LARGE = ModelShape(
    layers=28, hidden=3584, inner=18944, kv_width=512, vocabulary=152064, parameters=7_600_000_000
)


def placed(shape, gpus, gib=79, ranks=1, stage_gpus=0, **generator):
    spec = Generator("m", SingleTurn(), engine="transformers", **generator)
    return place(spec, Learner("m", ranks=ranks), stage_gpus, shape, Hardware(16, gpus, gib * GIB))


@pytest.mark.parametrize("gib", [23, 40, 79])
def test_one_gpu_is_shared_without_being_overdrawn(gib):
    placement = placed(SMALL, 1, gib)
    assert placement.generators * placement.generator_gpus + placement.learner_gpus <= 1
    assert 0 < placement.generators * placement.cache_bytes < gib * GIB - 16 * SMALL.parameters
    assert (placement.generators > 1) == (gib > 23)


def test_with_more_gpus_each_part_has_its_own():
    placement = placed(LARGE, 8, ranks=4, stage_gpus=1)
    assert placement.generators == 3
    assert placement.generator_gpus == 1
    assert placement.learner_gpus == 1
    assert 40 * GIB < placement.cache_bytes < 75 * GIB - 2 * LARGE.parameters


def test_a_large_model_fits_one_gpu_with_lora_and_recomputes_only_if_it_must():
    def recomputes(shape, longest):
        generator = Generator("m", SingleTurn(), engine="transformers")
        return place(
            generator, Learner("m", lora=Lora()), 0, shape, Hardware(16, 1, 79 * GIB), longest
        ).activation_checkpointing

    assert recomputes(SMALL, 1024) is False
    assert recomputes(LARGE, 1024) is False
    assert recomputes(LARGE, 16384) is True


def test_what_cannot_fit_is_refused_with_the_memory_estimates():
    with pytest.raises(ConfigError, match=r"learner needs about \d+\.\d GiB and 1 engine .* has 79.0 GiB"):
        placed(LARGE, 1)
    with pytest.raises(ConfigError, match=r"ranks +2\n +3 engines x 1 +3\n +needed +5\n +available +4"):
        placed(SMALL, 4, ranks=2, replicas=3)
    with pytest.raises(ConfigError, match=r"needs 1 GPUs, and Ray has 0\n +stages and models +1"):
        placed(SMALL, 0, stage_gpus=1)


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_a_config_gives_the_size_of_its_model(tiny, architecture):
    folder = tiny(architecture)
    assert read_shape(folder, {}).parameters == pytest.approx(load(folder).num_parameters(), rel=0.01)
