"""Reads a table through, a page at a time. `core/replay/pages.py` makes the pages."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._errors import Finished, quote
from tensorbroker.client.options import deadline_of
from tensorbroker.client.replay.backend import Backend
from tensorbroker.images.codec import ImageCodec, Images, codec_for
from tensorbroker.protocol.steps import MARKS
from tensorbroker.wire import CHUNK, FLOAT64, INT64, Array, Header, Limits, Value, leaves, schema_of

_PAGES_PER_SHARD = 16  # A save takes turns among the shards in about so many pages, or more.


@dataclass(frozen=True, slots=True)
class Part:
    """Some consecutive items of a table. Their ids are a tensor if the data holds any."""

    data: Any
    ids: Any


class Page(NamedTuple):
    """Some items as they travel, with their images still compressed."""

    codec: ImageCodec
    ids: Array
    priorities: Array | None  # A step that has none has NaN.
    marks: Array | None
    columns: list[Array]
    images: list[Images]

    @classmethod
    def read(cls, header: Header, value: Value, limits: Limits) -> "Page":
        settings = header["settings"]
        schema = schema_of(header["schema"], limits, header.get("tuple_names"))
        codec = codec_for(schema, settings["frames"], settings["compress"])
        is_prioritized, has_marks = bool(settings["alpha"]), "length" in settings
        form = [INT64, *[FLOAT64] * is_prioritized, *codec.columns, *[MARKS] * has_marks]
        (ids, *columns), images = codec.split(value, form, header["count"], header["sections"])
        priorities, marks = columns.pop(0) if is_prioritized else None, columns.pop() if has_marks else None
        return cls(codec, ids, priorities, marks, columns, images)

    def expanded(self, rows: slice = slice(None)) -> list[Array]:
        """The schema's columns of some of the items."""
        return self.codec.expanded([column[rows] for column in self.columns], self.images, np.empty)


class Scan:
    """The items that each shard held when this was made. `total` counts them, and `table` describes their table."""

    def __init__(self, backend: Backend[Any], timeout: float | None) -> None:
        self._backend, self._timeout, deadline = backend, timeout, deadline_of(timeout)
        backend.catch_up(deadline)
        backend.raise_failure()
        backend.open(deadline)
        self.name, self._bounds = backend.states[0].name, backend.bounds(deadline)
        for shard, bounds in enumerate(self._bounds):
            self._require(shard, bounds)
        self.table = max(self._bounds, key=lambda bounds: bounds["schema"] is not None)
        self.total = sum(bounds["end"] - bounds["first"] for bounds in self._bounds)

    def pages(self, size: int) -> Iterator[tuple[Header, Value]]:
        """The shards take turns, so that the whole is roughly oldest first."""
        # Small pages would repeat the frames that they share.
        turns = _PAGES_PER_SHARD if len(self._bounds) > 1 and not self.table["settings"]["frames"] else 1
        counts = [(bounds["end"] - bounds["first"]) // turns + 1 for bounds in self._bounds]
        for turn in itertools.zip_longest(*(self._pages(shard, count, size) for shard, count in enumerate(counts))):
            yield from filter(None, turn)

    def parts(self, count: int) -> Iterator[Part]:
        connection, pieces, missing = self._backend.connection, list[list[Array]](), count
        for shard in range(len(self._bounds)):
            for header, value in self._pages(shard, self.total, CHUNK):
                page, start = Page.read(header, value, connection.status.limits), 0
                while start < len(page.ids):
                    rows = slice(start, start := start + missing)
                    pieces.append([page.ids[rows], *page.expanded(rows)])
                    if not (missing := missing - len(pieces[-1][0])):
                        yield self._part(page, pieces)
                        missing = count
        if pieces:
            yield self._part(page, pieces)

    def _part(self, page: Page, pieces: list[list[Array]]) -> Part:
        """Joins the pieces, and empties their list."""
        (ids, *columns), schema = map(np.concatenate, zip(*pieces, strict=True)), page.codec.schema
        pieces.clear()
        connection = self._backend.connection
        as_tensor = schema.holds_tensors and not connection.options.numpy
        return Part(schema.build(columns, connection.revive), leaves.to_tensor("<i8", ids) if as_tensor else ids)

    def _pages(self, shard: int, count: int, size: int) -> Iterator[tuple[Header, Value]]:
        start, stop = self._bounds[shard]["first"], self._bounds[shard]["end"]
        while start < stop:
            deadline = deadline_of(self._timeout)
            call = self._backend.ask(shard, "scan", deadline, start=start, stop=stop, count=count, size=size)
            self._require(shard, call.result)
            if not call.result["count"]:  # All the rest have been evicted.
                return
            start = call.result["next"]
            yield call.result, call.received.pop()

    def _require(self, shard: int, reply: Header) -> None:
        if "origin" not in reply or reply["origin"] != self._bounds[shard]["origin"]:
            raise Finished(f"replay {quote(self.name)} was removed while it was being read")
