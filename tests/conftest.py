import importlib.util
import os
import shutil
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.helpers")

os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # on tiny models, more threads only wait for each other
os.environ.setdefault("RAY_worker_niceness", "0")  # or tests beside a run would starve it
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "1")
os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # or a GPU's fp32 convolutions and kernels round to TF32
os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm") and not importlib.util.find_spec("vllm"):
        pytest.skip("vLLM is not installed; `make test-vllm` runs this on a CPU build")
    if item.get_closest_marker("gpu") and not shutil.which("nvidia-smi"):
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(architecture, **config) gives the folder of a small random model."""
    from tests.helpers.tiny_models import save_model

    folders = {}

    def get(architecture="llama", **config):
        key = repr((architecture, config))
        if key not in folders:
            folders[key] = save_model(tmp_path_factory.mktemp(architecture), architecture, **config)
        return folders[key]

    return get


@pytest.fixture
async def simulated_clock():
    from tests.helpers.clock import simulated_time

    with simulated_time():
        yield


@pytest.fixture(scope="module")
def embedded_ray():
    from asyncrl.pipelines.cluster import ray_cluster

    with ray_cluster.connect():
        yield


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    """tiny_vlm(family) gives the folder of a small random vision-language model."""
    from tests.helpers.vision import save_vision_model

    return cache(lambda family="idefics3": save_vision_model(tmp_path_factory.mktemp(family), family))
