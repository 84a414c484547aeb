from contextlib import ExitStack

import pytest

from support.waiting import PATIENCE_SECONDS, eventually
from transom.services.kvstore import breaker
from transom.services.kvstore.client import StoreClient
from transom.services.kvstore.opening import make_connector
from transom.services.kvstore.settings import StoreSettings
from transom.services.kvstore.url import StoreUrl


class WatchedClient(StoreClient):
    def counts(self, operation):
        """The outcomes that its metrics have counted."""
        [family] = self.metrics.entries.collect()
        totals = [each for each in family.samples if each.name.endswith("_total") and each.value]
        return {each.labels["outcome"]: each.value for each in totals if each.labels["operation"] == operation}

    def store(self, entries, **settings):
        """Write, and return whether the store then has them all."""
        endings = []
        are_queued = [self.write(key, payload, on_end=endings.append, **settings) for key, payload in entries.items()]
        eventually(lambda: len(endings) == sum(are_queued), "the writes have ended")
        return all(are_queued + endings)

    def fetch(self, entries):
        return self.read({key: len(payload) for key, payload in entries.items()}).result(PATIENCE_SECONDS)


@pytest.fixture
def client_of(monkeypatch):
    """Makes a client of a URL, or of a connector that stands for it."""
    monkeypatch.setattr(breaker, "SHORTEST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(breaker, "LONGEST_PAUSE_SECONDS", 0.02)
    with ExitStack() as stack:

        def make(url, connector=None, timeout=PATIENCE_SECONDS, ttl=1000):
            settings = StoreSettings(StoreUrl.parse(url), timeout, ttl)
            client = WatchedClient(connector or make_connector(settings), settings)
            stack.callback(client.close)
            return client

        yield make
