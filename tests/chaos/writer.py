"""One client's writes. Each method makes one, and notes it once the broker has acknowledged it."""

import contextlib
import random
from collections import Counter

import tensorbroker as tb
from tests.chaos import items


class Writer:
    def __init__(self, member, weights, seed):
        self.counts = Counter()  # by activity
        self.last_add = None  # This is a counter's key, and its sum.
        self._member, self._random, client = member, random.Random(seed), member.client
        self._tables = {name: client.replay(name, **settings) for name, settings in items.TABLES.items()}
        self._queue, self._store = client.queue("queue", **items.QUEUE), client.store()
        self._weights = client.weights(weights)
        self.activities = {
            "plain": lambda: self.insert("plain"),
            "frames": lambda: self.insert("frames"),
            "queue": self.put,
            "store": self.add,
            weights: self.publish,
        }

    def insert(self, table, count=None):
        tags = [self._next_tag(table) for _ in range(count or self._random.randint(1, 4))]
        with self._writing(table) as era:
            for part in filter(None, (tags[:2], tags[2:])):  # pipelined
                self._tables[table].insert(items.rows(table, part))
            self._tables[table].flush()
            self._member.note(era, table, "inserted", tags)

    def fill_tables(self, audit):
        """Fills the tables in two steps that audits can follow, so that they evict although each run is short."""
        for _ in range(2):
            for name, settings in items.TABLES.items():
                self.insert(name, settings["capacity"] // 2)
            audit()

    def put(self):
        """Puts some items in the background. A flush acknowledges them, or else the last one does by waiting."""
        tags = [self._next_tag("queue") for _ in range(self._random.choice((1, 1, 3, 12)))]
        last_waits = self._random.random() < 0.5
        with self._writing("queue") as era:
            for tag in tags:
                self._queue.put(items.parcel(tag), wait=last_waits and tag == tags[-1])
            if not last_waits:
                self._queue.flush()
            for tag in tags:
                self._member.note(era, "queue", "put", tag)

    def add(self):
        with self._writing("store") as era:
            key = items.counter(self._member.number, era)
            self.last_add = key, self._store.add(key, 1)
            self._member.note(era, "store", "added", self.last_add[1])

    def publish(self):
        name = self._weights.name
        tag = self._next_tag(name)
        with self._writing(name) as era:
            self._member.note(era, name, "published", self._weights.publish(items.model(name, tag)), tag)

    @contextlib.contextmanager
    def _writing(self, activity):
        """Yields the era. The checker decides whether a reset excuses a `Finished`."""
        heard, era = self._member.heard, self._member.era
        try:
            yield era
        except tb.Finished as error:
            self._member.note(era, activity, "refused", heard, str(error))

    def _next_tag(self, activity):
        self.counts[activity] += 1
        return items.tag(self._member.number, self.counts[activity])
