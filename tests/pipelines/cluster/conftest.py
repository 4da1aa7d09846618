from functools import cache

import pytest

from asyncrl.models.hub import read_shape
from tests.helpers.published_shapes import write_config


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """published(name, lora, **config) gives a folder with only config.json, and the model's shape."""

    @cache
    def get(name, lora=None, **config):
        import torch  # noqa: F401  so that the shape is read in this process

        folder = write_config(tmp_path_factory.mktemp("published"), name, **config)
        return folder, read_shape(folder, {}, lora)

    return get
