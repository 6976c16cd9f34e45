"""What a table holds once its fields are known: items `first` to `end`, numbered as they came."""

import logging
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tensorbroker._errors import Invalid, LimitExceeded
from tensorbroker.core.replay.ring import Ring
from tensorbroker.core.replay.selectors import Prioritized, Uniform
from tensorbroker.core.resource import Resource
from tensorbroker.images.codec import Images, codec_for
from tensorbroker.images.store import ImageStore
from tensorbroker.protocol.settings import share_of
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.schema import Schema

log = logging.getLogger("tensorbroker")


class Rows(NamedTuple):
    """Some items as they travel."""

    columns: list[Array]
    groups: Sequence[Images] = ()


class Storage:
    def __init__(self, table: Resource, schema: Schema) -> None:
        self._table, self._budget = table, table.context.budget
        self._settings = settings = share_of(table.settings)
        self.schema, self.framing = schema, codec_for(schema, settings["frames"], settings["compress"])
        self.first = self.end = 0
        self._warned = False
        row_bytes = sum(column.nbytes for column in self.framing.columns)
        self.slot_bytes = row_bytes + (Prioritized if settings["alpha"] else Uniform).BYTES_PER_SLOT
        slots = self._count_slots(row_bytes)
        size, what = slots * self.slot_bytes, f"{table}, with {slots:,} items of {self.slot_bytes:,} bytes,"
        self._budget.require(size, what)
        rng = np.random.default_rng()
        try:
            self.ring = Ring(self.framing.columns, slots)
            self.sampler = Prioritized(slots, rng, settings["alpha"]) if settings["alpha"] else Uniform(slots, rng)
        except (MemoryError, ValueError):
            raise LimitExceeded(f"{what} needs {size:,} bytes, which the system refused") from None
        self.images = ImageStore(self.framing, slots, min(settings["max_bytes"] or 1 << 62, self._budget.limit) - size)
        table.charge(size)

    def __len__(self) -> int:
        return self.end - self.first

    @property
    def stored_bytes(self) -> int:
        return len(self) * self.slot_bytes + sum(arena.live_bytes(self.first) for arena in self.images.arenas)

    def append(self, rows: Rows, masses: Array | None, writer: Hashable = None, floor: int = 0) -> None:
        """Adds items, evicting the oldest to make room. If it raises, nothing has changed."""
        columns = list(rows.columns)
        start, stop = self.end, self.end + len(columns[0])
        first = max(self.first, stop - self.ring.slots)
        if groups := rows.groups:
            if first > start:  # more items than slots: the frames of those that never get one would crowd the arena
                columns = [column[first - start :] for column in columns]
                groups = self.images.used_by(columns, groups)
            first = max(first, self._store_images(writer, columns, groups, min(first, start), stop, floor))
        self.evict(first, stop)
        self.ring.write(stop - len(columns[0]), columns)
        self.sampler.add(start, stop, masses)
        self.end = stop

    def restore(self, rows: Rows, masses: Array | None) -> None:
        """Adds items that `rows` gave in an earlier run. It evicts none to make room for their frames: it raises."""
        columns, placed = list(rows.columns), list(zip(self.images.arenas, rows.groups, strict=True))
        for arena, images in placed:
            if any(
                columns[field].min() < 0 or columns[field].max() >= len(images.numbers) for field in arena.group.fields
            ):
                raise Invalid("an item refers to a frame that its record does not hold")
        growth = sum(arena.growth_for(images) for arena, images in placed)
        self._budget.require(growth, f"the next frames of {self._table}")
        self._table.charge(growth)
        for arena, images in placed:
            addresses = arena.restore(images, self.end + len(columns[0]) - 1)
            for field in arena.group.fields:
                columns[field] = addresses[columns[field]]
        self.append(Rows(columns), masses)

    def evict(self, first: int, end: int) -> None:
        if first > self.first:
            self.sampler.evict(self.first, first, end)
            self.first = first

    def rows(self, slots: Array) -> Rows:
        """Copies of some items, with their frames still compressed."""
        columns = self.ring.take(slots)
        return Rows(columns, self.images.pack(columns))

    def gather(self, slots: Array, outs: Sequence[Array]) -> None:
        """Writes some items whole into `outs`. Their frames, if any, must be stored raw."""
        if not self.images.arenas:
            self.ring.take(slots, outs)
            return
        arenas = {field: arena for arena in self.images.arenas for field in arena.group.fields}
        columns = self.ring.take(slots, [None if field in arenas else out for field, out in enumerate(outs)])
        for field, arena in arenas.items():
            arena.gather_raw(columns[field], outs[field])

    def _count_slots(self, row_bytes: int) -> int:
        capacity, max_bytes, min_size = (self._settings[name] for name in ("capacity", "max_bytes", "min_size"))
        if max_bytes is None:
            return int(capacity)
        slots = max_bytes // max(row_bytes, 1)
        if self.framing.groups:  # how well they will compress is unknown, so most of the bytes are left to frames
            raw = max_bytes // (self.schema.item_bytes + self.slot_bytes)
            slots = max(raw, max_bytes // (self.slot_bytes * (2 if capacity else 4))) if raw else 0
        if slots < min_size:
            raise Invalid(
                f"max_bytes {max_bytes:,} holds {slots:,} items of {self.schema.item_bytes:,} bytes, fewer than "
                f"min_size {min_size:,}, so sampling would wait for ever"
            )
        return int(min(slots, capacity or slots))

    def _store_images(
        self, writer: Hashable, columns: list[Array], groups: Sequence[Images], first: int, stop: int, floor: int
    ) -> int:
        table, max_bytes = self._table, self._settings["max_bytes"]
        own_room = (max_bytes or 1 << 62) - table.bytes
        room = min(own_room, self._budget.spare)
        try:
            try:
                admission = self.images.admit(writer, columns, groups, first, room)
            except LimitExceeded:  # a table that holds next to nothing may use the headroom too
                admission = self.images.admit(writer, columns, groups, first, min(own_room, self._budget.free))
        except LimitExceeded as error:
            limit = f"max_bytes {max_bytes:,}" if own_room < self._budget.free else f"max_memory {self._budget.limit:,}"
            raise LimitExceeded(f"{table} has reached {limit}: {error}") from None
        if admission.first > first and room < own_room and not self._warned:
            self._warned = True
            log.warning("%s has reached max_memory at %s items, and now evicts its oldest", table, f"{len(self):,}")
        self.images.commit(writer, admission, columns, stop - 1, floor)
        table.charge(admission.growth)
        return admission.first
