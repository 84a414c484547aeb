import pytest

from support.pair import Pair
from support.store import with_store
from support.valkey import valkey_server


@pytest.fixture(scope="package")
def server():
    with valkey_server() as running:
        yield running


@pytest.fixture
def store(server):
    """An empty store. The tests here share its server, and so do not end it."""
    server.client.flushall()
    return server


@pytest.fixture
def fleet(store):
    """Makes a Pair that has the store, and nothing in its caches."""
    pairs = []

    def new_fleet(model, **options):
        pairs.append(Pair(model, **with_store(store) | options))
        return pairs[-1]

    yield new_fleet
    for pair in pairs:
        for side in (pair.context, pair.generation):
            side.store.client.close()
