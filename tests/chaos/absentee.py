"""A client that misses a reset while it has a schema, prefetched batches and a write on its way.

It has a table and a queue to itself, because a worker's write that raced the reset could fix the old schema again.
"""

import contextlib
import itertools

import tensorbroker as tb
from tests.chaos import items
from tests.helpers import PATIENCE

_NAME = "absentee's"


class Absentee:
    def __init__(self, member):
        self._member, self._numbers = member, itertools.count(1)
        self._table = member.client.replay(_NAME, capacity=64)
        self._queue = member.client.queue(_NAME, **items.QUEUE)
        self._samples = self._table.batches(4, timeout=PATIENCE)
        self._items = self._queue.batches(1, collate="list", timeout=PATIENCE)
        self._write_and_read("plain")
        self._table.sample(1, timeout=PATIENCE)  # The prefetched batches arrive ahead of this one.

    def strand_a_write(self):
        """Call it once the client is cut off. The flush lasts until the write has surely left for the broker."""
        tags = self._tags()
        self._table.insert(items.rows("plain", tags), timeout=PATIENCE)
        with contextlib.suppress(tb.Timeout):
            self._table.flush(timeout=0)
        self._member.note(self._member.era, _NAME, "wrote", tags)

    def come_back(self):
        """Call it after the reset, once the brokers can be reached again."""
        self._member.hear()
        with contextlib.suppress(tb.Finished):
            self._table.flush(timeout=PATIENCE)
            self._member.note(self._member.era, _NAME, "outlived", "a write from before the reset was acknowledged")
        try:
            self._write_and_read("frames")
        except tb.Invalid as error:
            self._member.note(self._member.era, _NAME, "outlived", f"the old schema is still in use: {error}")
        for batches, handle in (self._samples, self._table), (self._items, self._queue):
            batches.close()
            handle.delete(timeout=PATIENCE)

    def _write_and_read(self, schema):
        era, tags = self._member.era, self._tags()
        self._table.insert(items.rows(schema, tags), timeout=PATIENCE)
        self._table.flush(timeout=PATIENCE)
        for tag in tags:
            self._queue.put({"tag": tag}, timeout=PATIENCE)
        self._member.note(era, _NAME, "wrote", tags)
        self._member.note(era, _NAME, "saw", _NAME, next(self._samples).data["tag"].tolist())
        self._member.note(era, _NAME, "saw", _NAME, [item["tag"] for item in next(self._items)])

    def _tags(self):
        return [items.tag(self._member.number, next(self._numbers)) for _ in range(8)]
