"""An outside store for the rigs that have no event loop."""

from threading import Event

from support.waiting import PATIENCE_SECONDS
from transom.services.engine.store.driver import StoreDriver
from transom.services.kvstore.envelope import HEADER_BYTES


class PatientDriver(StoreDriver):
    """The real driver, whose jobs a rig waits for between its steps."""

    def __init__(self, client, layout):
        super().__init__(client, layout)
        self.jobs = []
        self.holds = lambda job: False
        """The jobs for which this is true are kept back in `held`, as by a store that does not answer."""
        self.held = []
        self._unsettled = []
        self._has_news = Event()
        self._report = self._has_news.set

    def start(self, job):
        self.jobs.append(job)
        if self.holds(job):
            self.held.append(job)
        else:
            self._unsettled.append(job)
            super().start(job)

    def release(self):
        self.holds = lambda job: False
        while self.held:
            self._unsettled.append(self.held.pop(0))
            super().start(self._unsettled[-1])

    def settle(self):
        """Wait for the jobs that have been started. Returns whether there were any."""
        jobs, self._unsettled = self._unsettled, []
        while not all(job.has_ended for job in jobs):
            assert self._has_news.wait(PATIENCE_SECONDS)
            self._has_news.clear()
        return bool(jobs)


def use_store(engine, loaded):
    if loaded.store_client is None:
        return None
    driver = PatientDriver(loaded.store_client, engine.layout)
    engine.use_store(driver)
    return driver


def stored_entries(valkey):
    """The payloads in a store, by the key of their prefix and their group's label."""
    entries = {}
    for name in valkey.client.scan_iter():
        key = bytes.fromhex(name.decode().rpartition("-")[2])
        entries[key[:32], key[33:].decode()] = valkey.client.get(name)[HEADER_BYTES:]
    return entries


def with_store(valkey):
    """A worker's options. No load on the machine makes its client give up."""
    return {"kv_store": valkey.url, "kv_store_timeout": PATIENCE_SECONDS}
