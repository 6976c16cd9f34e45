"""One client's reads. Each method makes one, and notes what it saw."""

import functools
import time

import numpy as np

from tensorbroker.client.queue.source import ItemSource
from tests.chaos import items


class Reader:
    def __init__(self, client, diary, prefetching):
        self._client, self._diary = client, diary
        self._queue = client.queue("queue")
        self._batches = self._queue.batches(3, collate="list") if prefetching else None
        self.activities = {"queue": self.next_batch if prefetching else self.get, "sample": self.sample}
        for name in items.WEIGHTS:
            subscriber = client.weights(name).subscribe(push=prefetching)
            self.activities[name] = functools.partial(self.load, name, subscriber, items.model(name, 0))

    def get(self):
        asked = time.monotonic()  # one clock for every process of a host
        with self._queue.get() as item:
            self._received(item, asked)
        self._diary.note("queue", "done", item["tag"], time.monotonic())

    def next_batch(self):
        for item in next(self._batches):
            self._received(item, 0)  # prefetched, at a time unknown

    def sample(self):
        for name, settings in items.TABLES.items():
            table = self._client.replay(name)
            sample = table.sample(8)
            for tag in items.torn_rows(name, sample.data):
                self._diary.note(name, "torn", tag)
            self._diary.note("sample", "sampled", name, sample.ids.tolist(), sample.data["tag"].tolist())
            if "alpha" in settings:  # close to each other, so that an audit soon draws every row
                table.update_priorities(sample.ids, np.linspace(0.9, 1, 8))

    def load(self, name, subscriber, target):
        version, tag = subscriber.load_into(target, wait=True), int(target["tag"][0])
        if not items.is_whole_model(name, target):
            self._diary.note(name, "torn", tag)
        self._diary.note(name, "loaded", version, tag)

    def _received(self, item, asked):
        if not items.is_whole_parcel(item):
            self._diary.note("queue", "torn", item["tag"])
        self._diary.note("queue", "got", item["tag"], asked)


def note_leases(diary):
    """Notes the broker's id of each item that this process gets. Only that tells a second copy from a redelivery."""
    prepare = ItemSource.prepare

    def noting(source, call):
        for item_id, value in zip(call.result["items"], call.received, strict=True):
            diary.note("lease", "leased", item_id, source.connection.decode(value)["tag"])
        return prepare(source, call)

    ItemSource.prepare = noting
