from functools import cache

import pytest

from support.adapters import linear_layers, write_adapter


@pytest.fixture(scope="session")
def adapter_for(tmp_path_factory):
    """The folder of an adapter for every linear layer of a model, and its head. Each seed has another rank."""

    @cache
    def write(model, seed=0):
        folder = tmp_path_factory.mktemp("adapter")
        return write_adapter(model, folder, seed, r=3 + 2 * seed, target_modules=linear_layers(model))

    return write
