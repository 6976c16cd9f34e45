"""The reply that carries a sample: ids, what the selector says of each item, then the table's columns."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tensorbroker.core.replay.selectors import Selector
from tensorbroker.core.replay.storage import Storage
from tensorbroker.core.resource import Resource, Steps
from tensorbroker.images.codec import Images, section_sizes
from tensorbroker.protocol import Reply, Session
from tensorbroker.wire import Array, Column, Value, flat_bytes, span
from tensorbroker.wire.layout import place
from tensorbroker.wire.schema import measure, split
from tensorbroker.wire.value import fill

_STEP_ITEMS, _STEP_BYTES = 1 << 16, 48 << 20  # One turn of the loop gathers at most so much.


class Batch:
    def __init__(self, table: Resource, storage: Storage, info: tuple[Column, ...], count: int, **result: Any) -> None:
        """Raises if the batch would be too large, before anything is drawn."""
        self._table, self._storage, self._info, self._count = table, storage, info, count
        self._form, self._result = [*info, *storage.schema.columns], {"schema": storage.schema.data, **result}
        self._size = measure(self._form, count)
        table.context.limits.check("sample_bytes", self._size, f"bytes in a batch of {count:,}")
        self._packed = storage.codec.groups and storage.codec.compress  # The learner expands the images.
        self.is_large = count > _STEP_ITEMS or (self._size > _STEP_BYTES and count > 1)

    def gather(self, slots: Array, first_id: int, chances: list[Array], session: Session, now: float) -> Reply:
        storage, allocate, info = self._storage, self._table.context.allocate, [self._ids(slots, first_id), *chances]
        if self._packed:
            columns, groups = storage.rows(slots)
            arrays = [*info, *columns, *(section for images in groups for section in images)]
            value = allocate(session, span(arrays), now)
            fill(value.frames[0], arrays)
            return self._packed_reply(value, section_sizes(groups))
        value = allocate(session, self._size, now)
        outs = split(value, self._form, len(slots))
        for out, column in zip(outs, info, strict=False):
            out[...] = column
        storage.gather(slots, outs[len(info) :])
        return Reply(self._result, [value])

    def gather_in_steps(
        self, selector: Selector, first_id: int, beta: float | None, session: Session, now: float
    ) -> Steps:
        """Each step draws from the table as it then is, and copies whole items. With no `beta` it gives masses."""
        storage, count, allocate = self._storage, self._count, self._table.context.allocate
        form = [*self._info, *storage.codec.columns] if self._packed else self._form
        size = measure(form, count)
        value = Value(b"", size, [np.zeros(size, np.uint8)]) if self._packed else allocate(session, size, now)
        outs = split(value, form, count)
        info, columns = outs[: len(self._info)], outs[len(self._info) :]
        masses, least = info[1] if beta is None else np.empty(count), np.inf
        step = min(max(_STEP_BYTES * count // self._size, 1), _STEP_ITEMS)
        runs = [slice(start, min(start + step, count)) for start in range(0, count, step)]
        images: list[list[Images]] = [[] for _ in storage.codec.groups]
        for rows in runs:
            slots, masses[rows] = selector.pick(rows.stop - rows.start, storage.first, storage.end)
            info[0][rows], least = self._ids(slots, first_id), min(least, masses[rows].min())
            if beta is not None:
                info[2][rows] = masses[rows] / (selector.weigh()[0] or len(storage))
            if self._packed:
                self._pack(slots, [column[rows] for column in columns], images)
            else:
                storage.gather(slots, [column[rows] for column in columns])
            yield
        if beta is not None:
            for rows in runs:
                info[1][rows] = (least / masses[rows]) ** beta
                yield
        if not self._packed:
            return Reply(self._result, [value])
        sections = [section for parts in images for section in zip(*parts, strict=True)]
        pieces = [np.array_split(value.frames[0], len(runs)), *sections]
        offsets, size = place(sizes := [sum(piece.nbytes for piece in each) for each in pieces])
        joined = allocate(session, size, now)
        for offset, each in zip(offsets, pieces, strict=True):
            yield from _copy(each, joined.frames[0][offset:])
        return self._packed_reply(joined, sizes[1:])

    def _ids(self, slots: Array, first_id: int) -> Array:
        storage = self._storage
        ids: Array = (slots - storage.first) % storage.slots + (storage.first + first_id)
        return ids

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
        return Reply({**self._result, "frames": self._table.settings["frames"], "sections": sections}, [value])


def _copy(pieces: Iterable[Array], out: Array) -> Iterator[None]:
    for piece in map(flat_bytes, pieces):
        out[: len(piece)], out = piece, out[len(piece) :]
        yield
