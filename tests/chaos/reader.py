"""One client's reads. Each method makes one, and notes what it saw.

A read that may be served from what the client holds already bears the era of which the client has heard.
"""

import functools
import time

import numpy as np

from tensorbroker.client.queue.collate import items_in
from tensorbroker.client.queue.source import ItemSource
from tests.chaos import items


class Reader:
    def __init__(self, member, prefetching):
        self._member, self._client = member, member.client
        self._queue = self._client.queue("queue")
        self.activities = {"queue": self.get, "sample": self.sample}
        if prefetching:
            for name, max_wait in ("queue", None), ("short batches", 0.005):
                batches = self._queue.batches(3, collate="list", max_wait=max_wait)
                self.activities[name] = functools.partial(self.next_batch, batches)
        for name in items.WEIGHTS:
            self.follow(name, push=prefetching)

    def follow(self, name, push):
        subscriber = self._client.weights(name).subscribe(push=push)
        self.activities[name] = functools.partial(self.load, name, subscriber, items.model(name, 0))

    def prefetch_samples(self):
        self.activities["batches"] = functools.partial(self.next_sample, self._client.replay("frames").batches(8))

    def get(self):
        era, asked = self._member.era, time.monotonic()  # one clock for every process of a host
        with self._queue.get() as item:
            self._received(era, item, asked)
        len(self._queue)  # The block does not wait for a silent broker to take the acknowledgement, but this does.
        self._member.note(era, "queue", "done", item["tag"], time.monotonic())

    def next_batch(self, batches):
        era = self._member.heard
        for item in next(batches):
            self._received(era, item, 0)  # prefetched, at a time unknown

    def sample(self):
        for name, settings in items.TABLES.items():
            era, table = self._member.era, self._client.replay(name)
            sample = table.sample(8)
            self._member.note(era, "sample", "sampled", name, sample.ids.tolist(), self._tags(era, name, sample))
            if "alpha" in settings:  # close to each other, so that an audit soon draws every row
                table.update_priorities(sample.ids, np.linspace(0.9, 1, 8))

    def next_sample(self, batches):
        """It notes no ids, because a batch may have been fetched before a restore, which gives ids out again."""
        era = self._member.heard
        self._member.note(era, "batches", "saw", "frames", self._tags(era, "frames", next(batches)))

    def load(self, name, subscriber, target):
        era = self._member.heard
        version, tag = subscriber.load_into(target, wait=True), int(target["tag"][0])
        if not items.is_whole_model(name, target):
            self._member.note(era, name, "torn", tag)
        self._member.note(era, name, "loaded", version, tag)

    def _tags(self, era, table, sample):
        for tag in items.torn_rows(table, sample.data):
            self._member.note(era, table, "torn", tag)
        return sample.data["tag"].tolist()

    def _received(self, era, item, asked):
        if not items.is_whole_parcel(item):
            self._member.note(era, "queue", "torn", item["tag"])
        self._member.note(era, "queue", "got", item["tag"], asked)


def note_leases(member):
    """Notes the broker's id of each item that this process gets. Only that tells a second copy from a redelivery."""
    request, split, prepare = ItemSource.request, ItemSource.split, ItemSource.prepare

    def dating(source):
        call = request(source)
        call.era = member.era
        return call

    def dating_parts(source, call):
        parts = split(source, call)
        for part in parts:
            part.era = call.era
        return parts

    def noting(source, call):
        connection = source.connection
        found = items_in(call.received, call.result.get("runs"), connection.status.limits, connection.revive)
        for item_id, item in zip(call.result["items"], found, strict=True):
            member.note(call.era, "lease", "leased", item_id, item["tag"])
        return prepare(source, call)

    ItemSource.request, ItemSource.split, ItemSource.prepare = dating, dating_parts, noting
