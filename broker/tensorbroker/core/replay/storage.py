"""A table's data, once its fields are known. It knows nothing of requests, or of how items are picked."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorbroker._errors import Invalid, LimitExceeded, log
from tensorbroker.core.budget import Account
from tensorbroker.core.replay.episodes import Episodes, Writers
from tensorbroker.core.replay.ring import Ring
from tensorbroker.core.watcher import Watched
from tensorbroker.images.arena import Arena, lengths_of
from tensorbroker.images.codec import ImageCodec, Images
from tensorbroker.images.store import Admission, ImageStore
from tensorbroker.protocol import Session, Settings
from tensorbroker.protocol.steps import MARKS
from tensorbroker.wire import Array, Value, flat_bytes, span

_RAGGED_GUESS = 64  # Until its values come, a ragged field is taken to hold so many bytes for each item.


class Rows(NamedTuple):
    """Some items as they travel."""

    columns: list[Array]
    groups: Sequence[Images] = ()


class Storage(Watched):
    """Items `first` to `end`, numbered as they came: their columns in a ring, and their images in pages.

    The caller charges `slots * slot_bytes` to the account. The storage charges what the rest grows by.
    """

    def __init__(self, codec: ImageCodec, slots: int, slot_bytes: int, settings: Settings, account: Account) -> None:
        self.codec, self.schema, self.slots, max_bytes = codec, codec.schema, slots, settings["max_bytes"]
        self.first = self.end = 0
        self.ring = Ring(codec.columns, slots)
        # Addresses are reserved whatever the quota, so that a journal's images find their places under a lower one.
        reach = min(max_bytes or 1 << 62, account.budget.whole.limit) - slots * slot_bytes
        # If even its columns are over the quota, the table cannot grow, and a size of 0 would only make its pages tiny.
        allowed = account.budget.limit - slots * slot_bytes
        self.images = ImageStore(codec, slots, min(reach, allowed) if allowed >= 0 else reach, reach)
        self.episodes: Episodes | None = None
        if length := settings.get("length"):
            self.episodes = Episodes(slots, length, settings["stride"], settings["pad"], account)
        self.columns = [*codec.columns, MARKS] if length else codec.columns  # Items come, and are exported, as these.
        self.assigned: set[int] = set()  # These fields have been overwritten in some items.
        self._slot_bytes, self._max_bytes, self._account = slot_bytes, max_bytes, account
        self._warned = False

    def __len__(self) -> int:
        return self.end - self.first

    @property
    def stored_bytes(self) -> int:
        return len(self) * self._slot_bytes + sum(arena.live_bytes(self.first) for arena in self.images.arenas)

    @property
    def raw_bytes(self) -> int:
        ragged = self.images.arenas[-1].live_bytes(self.first) if self.schema.ragged else 0
        return len(self) * self.schema.item_bytes + ragged

    def append(
        self,
        rows: Rows,
        writer: Session | None = None,
        floor: int = 0,
        staged: Writers = (),
        heaviest: slice | None = None,
    ) -> Array | None:
        """Adds items, evicting the oldest to make room. If it raises, nothing has changed.

        Items that were `staged` have been acknowledged to those writers, so it does not refuse them.
        If they are several inserts that a client has joined, only the `heaviest` of those has to fit whole.
        In a table of steps, it returns the starts of the windows that they complete.
        """
        columns, episodes = list(rows.columns), self.episodes
        runs = episodes.sort(columns.pop(), self.first, promised=bool(staged)) if episodes else None
        start, stop = self.end, self.end + len(columns[0])
        first = max(self.first, stop - self.slots)
        if rows.groups:
            columns, admission = self._admit(writer, Rows(columns, rows.groups), min(first, start), heaviest)
            skipped = stop - start - len(columns[0])
            first = start + skipped if skipped else max(first, admission.first)
            for watcher in self.watchers:
                watcher.before_evict(first)
            self.images.commit(writer, admission, columns, stop - 1, floor)
            self._account.charge(admission.growth)
        for watcher in self.watchers:
            watcher.before_evict(first)
        self.ring.write(stop - len(columns[0]), columns)
        self.first, self.end = first, stop
        if episodes is None or runs is None:
            return None
        return episodes.link(runs, start, first, [(writer, stop - start)] if writer else staged)

    def assign(self, numbers: Array, columns: dict[int, Array]) -> None:
        """Overwrites some fields, by their indices, of items that are here."""
        for watcher in self.watchers:
            watcher.before_assign(numbers, columns)
        for field, column in columns.items():
            self.ring.assign(field, numbers % self.slots, column)
        self.assigned.update(columns)

    def restore_images(self, rows: Rows) -> Rows:
        """Puts an earlier run's images back, and returns the rows to append. It raises rather than evict for room."""
        columns, placed = list(rows.columns), list(zip(self.images.arenas, rows.groups, strict=True))
        for arena, images in placed:
            positions = [columns[field] for field in arena.group.fields]
            if any(column.min() < 0 or column.max() >= len(images.numbers) for column in positions):
                raise Invalid("an item refers to a frame that its record does not hold")
        growth = sum(arena.growth_for(images, self.first) for arena, images in placed)
        self._account.budget.require(growth, f"the next frames of {self._account.owner}")
        self._account.charge(growth)
        for arena, images in placed:
            addresses = arena.restore(images, self.first, self.end + len(columns[0]) - 1)
            for field in arena.group.fields:
                columns[field] = addresses[columns[field]]
        return Rows(columns)

    def rows(self, slots: Array) -> Rows:
        """Copies of some items, with their images still compressed."""
        columns = self.ring.take(slots)
        return Rows(columns, self.images.pack(columns))

    def export(self, start: int, stop: int) -> Rows:
        """Copies of items `start` to `stop`, as `append` takes them, but with positions for their images."""
        slots = np.arange(start, stop) % self.slots
        columns, groups = self.rows(slots)
        return Rows([*columns, self.episodes.marks[slots]] if self.episodes else columns, groups)

    def packed_bytes(self, slots: Array, *, images: bool) -> int:
        """The bytes of some items' ragged fields, and perhaps of their distinct images."""
        total = 0
        for group in (group for group in self.codec.groups if images or group.ragged):
            addresses = np.concatenate([self.ring.column(field, slots) for field in group.fields], axis=1)
            total += int(lengths_of(addresses if group.ragged else np.unique(addresses)).sum())
        return total

    def gather(self, slots: Array, outs: Sequence[Array]) -> None:
        """Writes some items whole into `outs`. They must have no ragged field, and no compressed image."""
        if not self.images.arenas:
            self.ring.take(slots, outs)
            return
        arenas = {field: arena for arena in self.images.arenas for field in arena.group.fields}
        columns = self.ring.take(slots, [None if field in arenas else out for field, out in enumerate(outs)])
        for field, arena in arenas.items():
            assert isinstance(arena, Arena)
            arena.gather_raw(columns[field], outs[field])

    def _admit(
        self, writer: Session | None, rows: Rows, first: int, heaviest: slice | None
    ) -> tuple[list[Array], Admission]:
        """Plans room for images, and changes nothing. It returns the columns of the items that are to be stored."""
        account, budget, max_bytes = self._account, self._account.budget, self._max_bytes
        own_room = (max_bytes or 1 << 62) - account.bytes
        room, utmost = min(own_room, budget.spare(10)), min(own_room, budget.free)
        # Some items may never get a slot, and their images would only crowd the arena.
        kept = self._part(rows, slice(-self.slots, None)) if len(rows.columns[0]) > self.slots else rows
        try:
            try:
                admission = self.images.admit(writer, kept.columns, kept.groups, first, room)
            except LimitExceeded:  # A table that holds next to nothing may use the headroom too, for one insert.
                if heaviest is None:
                    admission = self.images.admit(writer, kept.columns, kept.groups, first, utmost)
                else:
                    alone = self._part(self._part(rows, heaviest), slice(-self.slots, None))
                    needed = self.images.admit(writer, alone.columns, alone.groups, self.end, utmost).growth
                    kept, admission = self._admit_newest(writer, kept, first, max(room, needed))
        except LimitExceeded as error:
            limit = f"max_bytes {max_bytes:,}" if own_room < budget.free else budget.tightest(lambda each: each.free)
            raise LimitExceeded(f"{account.owner} has reached {limit}: {error}") from None
        evicts = admission.first > first or len(kept.columns[0]) < min(len(rows.columns[0]), self.slots)
        if evicts and room < own_room and not self._warned:
            self._warned, name = True, budget.tightest(lambda each: each.spare(10)).name
            size = f"{max(len(self), len(kept.columns[0])):,}"
            log.warning("%s has reached %s at %s items, and now evicts its oldest", account.owner, name, size)
        return kept.columns, admission

    def _admit_newest(self, writer: Session | None, rows: Rows, first: int, room: int) -> tuple[Rows, Admission]:
        """Of inserts that fit only one by one, the later evict the earlier, as if each had come by itself."""
        while True:
            try:
                return rows, self.images.admit(writer, rows.columns, rows.groups, first, room)
            except LimitExceeded:
                if not (count := len(rows.columns[0]) * 3 // 4):
                    raise
            rows, first = self._part(rows, slice(-count, None)), self.end

    def _part(self, rows: Rows, where: slice) -> Rows:
        columns = [column[where] for column in rows.columns]
        return Rows(columns, self.images.used_by(columns, rows.groups))


def dimensions(codec: ImageCodec, settings: Settings, extra_bytes: int) -> tuple[int, int]:
    """How many slots a table has, and the bytes of each, of which `extra_bytes` are kept outside the storage."""
    capacity, max_bytes = settings["capacity"], settings["max_bytes"]
    row_bytes, item_bytes = sum(column.nbytes for column in codec.columns), codec.schema.item_bytes
    slot_bytes = row_bytes + extra_bytes + (Episodes.BYTES_PER_SLOT if settings.get("length") else 0)
    item_bytes += _RAGGED_GUESS * len(codec.schema.ragged)
    if max_bytes is None:
        return capacity, slot_bytes
    slots = max_bytes // max(row_bytes, 1)
    if codec.groups:  # Nobody knows yet how well the images will compress, so most of the bytes are left to them.
        raw = max_bytes // (item_bytes + slot_bytes)
        slots = max(raw, max_bytes // (slot_bytes * (2 if capacity else 4))) if raw else 0
    for name in "min_size", "length":
        if slots < (settings.get(name) or 0):
            raise Invalid(
                f"max_bytes {max_bytes:,} holds {slots:,} items of {item_bytes:,} bytes, fewer than "
                f"{name} {settings[name]:,}, so sampling would wait for ever"
            )
    return min(slots, capacity or slots), slot_bytes


def value_of(arrays: Sequence[Array]) -> Value:
    """Some arrays end to end, without a copy."""
    return Value(b"", span(arrays), [flat_bytes(array) for array in arrays])
