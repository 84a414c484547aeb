"""An outside store that workers share. It is slow, full or dead by turns, and it loses and damages entries.

An entry's payload is only the number under which its rows are kept aside, but it goes through the real envelope.
"""

from collections import Counter

from transom.services.engine.store.jobs import Load, Lookup, Save
from transom.services.kvstore import envelope

_PAYLOAD_BYTES = 4
_TIMEOUT_SECONDS = 2.0


class Store:
    def __init__(self, clock):
        self.clock = clock
        self.values, self.counts = {}, Counter()
        self.is_full = self.is_dead = False
        self.delay_seconds = 0.0
        self._rows = []

    def put(self, key, rows):
        self.values[key] = envelope.seal(key, len(self._rows).to_bytes(_PAYLOAD_BYTES, "little"))
        self._rows.append(rows)

    def get(self, key):
        """None for an entry that is missing or damaged."""
        if key not in self.values:
            return None
        payload = envelope.unseal(key, self.values[key], _PAYLOAD_BYTES)
        if payload is None:
            self.counts["damaged entries refused"] += 1
            return None
        return self._rows[int.from_bytes(payload, "little") % len(self._rows)]

    def lose_entries(self, share):
        self.values = {key: value for key, value in self.values.items() if self.clock.random.random() >= share}

    def damage_entries(self, share):
        """Each gets a flipped bit, or another entry's value."""
        random, values = self.clock.random, list(self.values.values())
        for key, value in self.values.items():
            if random.random() < share:
                flipped = bytearray(value)
                flipped[-_PAYLOAD_BYTES] ^= 1
                self.values[key] = random.choice([bytes(flipped), random.choice(values)])


class StoreDriver:
    """One worker's way to the store. As with the real client, every job ends, at the latest at a timeout."""

    def __init__(self, store, worker):
        self._store, self._worker = store, worker

    def start(self, job):
        clock = self._store.clock
        seconds = self._store.delay_seconds + clock.latency()
        clock.after(min(seconds, _TIMEOUT_SECONDS), self._worker.do, self._end, job, seconds < _TIMEOUT_SECONDS)

    def accepts(self, size_bytes):
        return not self._store.is_dead

    def extend(self, group, entries, retain_seconds):
        """Nothing expires here, but anything can be lost."""

    def _end(self, job, is_in_time):
        is_answered = is_in_time and not self._store.is_dead
        match job:
            case Lookup() if is_answered:
                job.present = self._store.values.keys() & job.keys
            case Load() if is_answered:
                self._load(job)
            case Save() if is_answered and not self._store.is_full:
                self._save(job)
            case Save():
                job.has_failed = True
        job.has_ended = True
        self._worker.loop.on_store_news()

    def _save(self, job):
        for entry in job.run.entries:
            if job.overwrites or entry.key not in self._store.values:
                rows = {}
                for memory in self._worker.memories:
                    rows |= memory.rows_in(job.blocks[memory.rank], job.run, entry)
                self._store.put(entry.key, rows)

    def _load(self, job):
        rows = {entry: self._store.get(entry.key) for run in job.runs for entry in run.entries}
        if None not in rows.values():
            job.blocks = [[memory.pages_with(rows, run) for memory in self._worker.memories] for run in job.runs]
