"""One client's writes. Each method makes one, and notes it once the broker has acknowledged it."""

import random
from collections import Counter

from tests.chaos import items


class Writer:
    def __init__(self, client, diary, weights, seed):
        self.counts = Counter()  # by activity
        self._diary, self._random = diary, random.Random(seed)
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

    def insert(self, table):
        tags = [self._next_tag(table) for _ in range(self._random.randint(1, 4))]
        for part in filter(None, (tags[:2], tags[2:])):  # pipelined
            self._tables[table].insert(items.rows(table, part))
        self._tables[table].flush()
        self._diary.note(table, "inserted", tags)

    def put(self):
        tag = self._next_tag("queue")
        self._queue.put(items.parcel(tag))
        self._diary.note("queue", "put", tag)

    def add(self):
        self.counts["store"] += 1
        self._diary.note("store", "added", self._store.add(str(self._diary.process), 1))

    def publish(self):
        name = self._weights.name
        tag = self._next_tag(name)
        self._diary.note(name, "published", self._weights.publish(items.model(name, tag)), tag)

    def _next_tag(self, activity):
        self.counts[activity] += 1
        return items.tag(self._diary.process, self.counts[activity])
