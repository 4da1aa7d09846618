import pytest


@pytest.fixture(scope="module")
def shared_server(tiny, tmp_path_factory):
    from tests.helpers.tinker_server import serving  # skips the test if the SDK is missing

    with serving(tiny(), tmp_path_factory.mktemp("server"), max_lora_rank=8, max_length=400) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.close_clients()
