"""The reply that carries a sample: ids, what the selector says of each item, then the table's columns.

A sample of windows has `length` rows of each column for each, and ends with their steps' ids. Where a window is cut
short, those are -1, and the rows repeat its last step.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tensorbroker.core.replay.contents import Contents
from tensorbroker.core.replay.selectors import Selector
from tensorbroker.core.replay.storage import Storage
from tensorbroker.core.resource import Steps
from tensorbroker.images.codec import Images, section_sizes
from tensorbroker.protocol import Reply, Session
from tensorbroker.protocol.steps import sample_columns
from tensorbroker.wire import Array, Column, Value, flat_bytes, span
from tensorbroker.wire.layout import place
from tensorbroker.wire.schema import measure, split
from tensorbroker.wire.value import fill

_STEP_ROWS, _STEP_BYTES = 1 << 16, 48 << 20  # One turn of the loop gathers at most so much.
_RAGGED_COST = 6  # A byte of a ragged field takes about so many times as long to gather.


class Batch:
    def __init__(
        self, table: Contents, storage: Storage, first_id: int, info: tuple[Column, ...], count: int, **result: Any
    ) -> None:
        """Raises if the batch would be too large, before anything is drawn. Ragged fields count at their mean size."""
        self._table, self._storage, self._first_id, self._info, self._count = table, storage, first_id, info, count
        codec, self._length = storage.codec, storage.episodes.length if storage.episodes else None
        self._result = {**table.structure, **result, **({"length": self._length} if self._length else {})}
        self._form = [*info, *sample_columns(storage.schema.columns, self._length)]
        self._packed = bool(codec.groups and (codec.compress or storage.schema.ragged))  # The learner expands them.
        self._size, rows = measure(self._form, count), count * (self._length or 1)
        ragged = rows * (storage.raw_bytes // len(storage) - storage.schema.item_bytes) if storage.schema.ragged else 0
        self._require_room(self._size + ragged)
        cost = self._size + _RAGGED_COST * ragged
        self._step = max(min(_STEP_BYTES * count // cost, _STEP_ROWS * count // rows), 1)
        self.is_large = self._step < count

    def gather(self, starts: Array, chances: list[Array], session: Session, now: float) -> Reply:
        storage, allocate, info = self._storage, self._table.context.allocate, [self._ids(starts), *chances]
        slots, step_ids = self._slots(starts)
        if self._packed:
            columns, groups = storage.rows(slots)
            arrays = [*info, *columns, *step_ids, *(section for images in groups for section in images)]
            value = allocate(session, span(arrays), now)
            fill(value.frames[0], arrays)
            return self._packed_reply(value, section_sizes(groups))
        value = allocate(session, self._size, now)
        outs = split(value, self._form, len(starts))
        for out, column in zip(outs, info, strict=False):
            out[...] = column
        storage.gather(slots, self._rows_of(outs[len(info) :], step_ids))
        return Reply(self._result, [value])

    def gather_in_steps(self, selector: Selector, beta: float | None, session: Session, now: float) -> Steps:
        """Each step draws from the table as it then is, and copies whole items. With no `beta` it gives masses."""
        storage, count, allocate = self._storage, self._count, self._table.context.allocate
        form = [*self._info, *sample_columns(storage.codec.columns, self._length)] if self._packed else self._form
        size = measure(form, count)
        value = Value(b"", size, [np.zeros(size, np.uint8)]) if self._packed else allocate(session, size, now)
        outs = split(value, form, count)
        info, columns = outs[: len(self._info)], outs[len(self._info) :]
        masses, least = info[1] if beta is None else np.empty(count), np.inf
        runs = [slice(start, min(start + self._step, count)) for start in range(0, count, self._step)]
        images: list[list[Images]] = [[] for _ in storage.codec.groups]
        for rows in runs:
            if not (choices := selector.choices(storage.first, storage.end)):
                self._repeat([*outs, masses], rows.start)
                break
            starts, masses[rows] = selector.pick(rows.stop - rows.start, storage.first, storage.end)
            info[0][rows], least = self._ids(starts), min(least, masses[rows].min())
            if beta is not None:
                info[2][rows] = masses[rows] / (selector.weigh()[0] or choices)
            slots, step_ids = self._slots(starts)
            own = self._rows_of([column[rows] for column in columns], step_ids)
            if self._packed:
                self._pack(slots, own, images)
            else:
                storage.gather(slots, own)
            yield None
        if beta is not None:
            for rows in runs:
                info[1][rows] = (least / masses[rows]) ** beta
                yield None
        if not self._packed:
            return Reply(self._result, [value])
        sections = [section for parts in images for section in zip(*parts, strict=True)]
        pieces = [np.array_split(value.frames[0], len(runs)), *sections]
        offsets, size = place(sizes := [sum(piece.nbytes for piece in each) for each in pieces])
        joined = allocate(session, size, now)
        for offset, each in zip(offsets, pieces, strict=True):
            yield from _copy(each, joined.frames[0][offset:])
        return self._packed_reply(joined, sizes[1:])

    def _ids(self, slots: Array) -> Array:
        storage = self._storage
        oldest = storage.first % storage.slots
        ids: Array = slots + (self._first_id + storage.first - oldest)
        np.add(ids, storage.slots, out=ids, where=slots < oldest)
        if leaps := self._table.leaps:
            ids += leaps.shifts_of(ids - self._first_id)
        return ids

    def _slots(self, starts: Array) -> tuple[Array, list[Array]]:
        """The slots whose rows make up these draws, and for windows the column of their steps' ids."""
        slots, step_ids = starts, []
        if episodes := self._storage.episodes:
            windows = episodes.walk(starts)
            slots, step_ids = windows.reshape(-1), [self._ids(windows)]
            if episodes.pad:
                step_ids[0][:, 1:][windows[:, 1:] == windows[:, :-1]] = -1
        if self._storage.schema.ragged:
            self._size += self._storage.packed_bytes(slots, images=False)
            self._require_room(self._size)
        return slots, step_ids

    def _rows_of(self, outs: list[Array], step_ids: list[Array]) -> list[Array]:
        """Views of the table's columns with a row for each slot. It fills in the column of the steps' ids."""
        if not step_ids:
            return outs
        outs[-1][...] = step_ids[0]
        return [out.reshape(step_ids[0].size, *out.shape[2:]) for out in outs[:-1]]

    def _repeat(self, outs: list[Array], filled: int) -> None:
        """Fills the rest of a batch from its first rows, since the table has meanwhile lost its last window."""
        for out in outs:
            out[filled:] = out[np.arange(self._count - filled) % filled]

    def _require_room(self, size: int) -> None:
        self._table.context.limits.check("sample_bytes", size, f"bytes in a batch of {self._count:,}")

    def _pack(self, slots: Array, outs: list[Array], images: list[list[Images]]) -> None:
        """Fills one step's rows. Their images follow those of the earlier steps."""
        columns, groups = self._storage.rows(slots)
        for out, column in zip(outs, columns, strict=True):
            out[...] = column
        for group, earlier, new in zip(self._storage.codec.groups, images, groups, strict=True):
            for field in group.fields:
                outs[field] += sum(len(other.numbers) for other in earlier)
            earlier.append(new)

    def _packed_reply(self, value: Value, sections: list[int]) -> Reply:
        frames, raw = self._table.settings["frames"], {} if self._storage.codec.compress else {"compress": False}
        return Reply({**self._result, "frames": frames, "sections": sections, **raw}, [value])


def _copy(pieces: Iterable[Array], out: Array) -> Iterator[None]:
    for piece in map(flat_bytes, pieces):
        out[: len(piece)], out = piece, out[len(piece) :]
        yield None
