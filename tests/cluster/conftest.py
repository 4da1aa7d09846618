import pytest

from tests.helpers.cluster import local_cluster, small_gpus


@pytest.fixture
def cluster():
    with local_cluster(VLLM_ALLREDUCE_USE_SYMM_MEM="0") as started, small_gpus():
        yield started
