"""The reply that carries a sample: ids, what the selector says of each item, then the table's columns."""

from typing import Any

from tensorbroker.core.replay.storage import Storage
from tensorbroker.core.resource import Resource
from tensorbroker.images.codec import section_sizes
from tensorbroker.protocol import Reply, Session
from tensorbroker.wire import Array, Column, span
from tensorbroker.wire.schema import measure, split
from tensorbroker.wire.value import fill


class Batch:
    def __init__(self, table: Resource, storage: Storage, info: tuple[Column, ...], count: int) -> None:
        """Raises if the batch would be too large, before anything is drawn."""
        self._table, self._storage, self._form = table, storage, [*info, *storage.schema.columns]
        self._size = measure(self._form, count)
        table.context.limits.check("sample_bytes", self._size, f"bytes in a batch of {count:,}")

    def gather(self, slots: Array, first_id: int, chances: list[Array], session: Session, now: float) -> Reply:
        table, storage = self._table, self._storage
        info = [(slots - storage.first) % storage.slots + (storage.first + first_id), *chances]
        result: dict[str, Any] = {"schema": storage.schema.data}
        if storage.codec.groups and storage.codec.compress:  # The learner expands the images.
            columns, groups = storage.rows(slots)
            arrays = [*info, *columns, *(section for images in groups for section in images)]
            value = table.context.allocate(session, span(arrays), now)
            fill(value.frames[0], arrays)
            result |= {"frames": table.settings["frames"], "sections": section_sizes(groups)}
        else:
            value = table.context.allocate(session, self._size, now)
            outs = split(value, self._form, len(slots))
            for out, column in zip(outs, info, strict=False):
                out[...] = column
            storage.gather(slots, outs[len(info) :])
        return Reply(result, [value])
