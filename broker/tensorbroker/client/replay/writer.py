"""Turns batches and priorities into pipelined writes, for one table in one process."""

import functools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._errors import Invalid, quote
from tensorbroker.client.batcher import WINDOW, Batcher, Write
from tensorbroker.client.connection import Connection
from tensorbroker.images.codec import ImageCodec, codec_for
from tensorbroker.images.dedup import Deduplicator
from tensorbroker.protocol.settings import Settings, check_priorities, require_prioritized
from tensorbroker.wire import leaves
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.header import Header
from tensorbroker.wire.limits import ALIGN, CHUNK, SMALL
from tensorbroker.wire.schema import FLOAT64, INT64, Schema, infer, schema_of
from tensorbroker.wire.value import span

log = logging.getLogger("tensorbroker")

_IMAGE = 4096  # bytes, from which a field of integers looks like an image
_LIMITED_AHEAD = 8  # inserts that a writer may be ahead of a rate limiter

Opener = Callable[..., Settings]
"""Opens the table, given a deadline and perhaps `schema=`, and returns its settings, with its schema as `like`."""


class Described(NamedTuple):
    """A table, as a writer needs to know it."""

    settings: dict[str, Any]
    schema: Schema | None
    framing: ImageCodec | None  # if it has frames
    headers: tuple[Header, Header]  # of inserts without priorities, and with


class Inserter:
    def __init__(self, connection: Connection, name: str, insert: Header, update: Header) -> None:
        self.inserts, self.updates = Batcher(connection.io, name), Batcher(connection.io, name)
        self.inserts.partner, self.updates.partner = self.updates, self.inserts
        connection.batchers += self.inserts, self.updates
        self._table: Described | None = None
        self._connection, self._name = connection, name
        self._insert, self._update = insert, update
        self._numbering = connection.state(("numbering", name), threading.Lock)

    def raise_failure(self) -> None:
        if self.inserts.failure or self.updates.failure:
            self.inserts.raise_failure()
            self.updates.raise_failure()

    def insert(self, opener: Opener, batch: Any, priorities: Any, deadline: float | None) -> None:
        table = self._look(opener, deadline)
        _, columns = self._columns(table, batch, priorities)
        if table.schema is None:  # this batch is sound, so it may fix the fields
            opener(deadline, schema=infer(batch, self._connection.io.session.limits, batched=True).data)
            self.insert(opener, batch, priorities, deadline)
            return
        if not self.inserts.has_credit():
            self._connection.settle(self.inserts, self.inserts.has_credit, deadline)
        self.add_rows(table, columns, priorities is not None)

    def add_rows(self, table: Described, columns: Sequence[Array], prioritized: bool) -> None:
        """Queues columns that have been checked, without waiting for credit."""
        header, count = table.headers[prioritized], len(columns[0])
        if table.framing is None:
            self._add(table, self._writes(header, count, columns))
        else:
            with self._numbering:  # frames must reach the broker in the order of their numbers
                self._add(table, self._framed_writes(table, table.framing, header, count, columns))

    def update(self, opener: Opener, ids: Any, priorities: Any, deadline: float | None) -> None:
        require_prioritized(self._name, self._look(opener, deadline).settings)
        columns = update_columns(ids, priorities)
        if not self.updates.has_credit():
            self._connection.settle(self.updates, self.updates.has_credit, deadline)
        self.add_updates(columns)

    def add_updates(self, columns: Sequence[Array]) -> None:
        self.updates.add(self._writes(self._update, len(columns[0]), columns))

    def _look(self, opener: Opener, deadline: float | None) -> Described:
        """The table as the broker last described it."""
        settings = self._connection.io.registry.known.get(("replay", self._name))
        if settings is None or self._table is None:  # its first call must check this handle's settings, too
            return self._learn(opener(deadline))
        return self._table if self._table.settings is settings else self._learn(settings)

    def _learn(self, settings: Settings) -> Described:
        data = settings["like"]
        plain, prioritized = ({**self._insert, "schema": data, "prioritized": flag} for flag in (False, True))
        schema = schema_of(data, self._connection.io.session.limits) if data else None
        framing = codec_for(schema, settings["frames"], settings["compress"]) if schema else None
        if framing and not framing.groups:
            self._connection.state(("hint", self._name), functools.partial(_hint_at_frames, self._name, framing.schema))
            framing = None
        self._table = table = Described(settings, schema, framing, (plain, prioritized))
        return table

    def _add(self, table: Described, writes: list[Write]) -> None:
        if table.settings["samples_per_insert"] is not None:
            # A copy of the header is never joined with another, so the limiter overshoots by one insert at most.
            share = WINDOW // _LIMITED_AHEAD
            writes = [Write({**header}, rows, data, max(credit, share)) for header, rows, data, credit in writes]
        self.inserts.add(writes)

    def _columns(self, table: Described, batch: Any, priorities: Any) -> tuple[int, list[Array]]:
        schema = table.schema or infer(batch, self._connection.io.session.limits, batched=True)
        count, columns = schema.take(batch)
        if priorities is not None:
            require_prioritized(self._name, table.settings)
            columns.append(_priorities(priorities, count))
        return count, columns

    def _writes(self, header: Header, count: int, columns: Sequence[Array]) -> list[Write]:
        """Snapshots of the columns: small ones to be joined with their neighbours, large ones cut into chunks."""
        size = sum([column.nbytes for column in columns])
        if size < min(2 * SMALL, self.inserts.message_bytes // 2):
            return [Write(header, count, [column.tobytes() for column in columns], size)] if count else []
        writes = []
        for rows in _blocks(columns, self.inserts.message_bytes - ALIGN * len(columns)):
            value = self._connection.snapshot(b"", span(rows), rows)
            writes.append(Write(header, len(rows[0]), value, value.size))
        return writes

    def _framed_writes(
        self, table: Described, framing: ImageCodec, header: Header, count: int, columns: Sequence[Array]
    ) -> list[Write]:
        deduplicator = self._connection.state(("frames", self._name, framing.compress), Deduplicator)
        # Were none of its frames to repeat or compress, a message must still be small beside the table.
        writes: list[Write] = []
        max_bytes = table.settings["max_bytes"]
        alone = max_bytes is not None and max_bytes < 4 * CHUNK
        size = min(self.inserts.message_bytes * 7 // 8, (max_bytes or 8 * CHUNK) // 8)
        for rows in _blocks(columns, size) if count else ():
            encoded = deduplicator.encode(framing, rows, continued=bool(writes))
            writes.append(Write({**header} if alone else header, len(rows[0]), encoded, encoded.bytes_held))
        return writes


def update_columns(ids: Any, priorities: Any) -> list[Array]:
    ids = _vector("ids", ids, "iu", None).astype(INT64.dtype, copy=False)
    return [ids, _priorities(priorities, len(ids))]


def _hint_at_frames(name: str, schema: Schema) -> bool:
    images = {
        field: 3 if len(shape) > 2 and shape[-1] <= 4 else 2
        for field, (dtype, shape, nbytes) in zip(schema.names, schema.columns, strict=True)
        if len(shape) >= 2 and nbytes >= (_IMAGE if dtype.kind in "iub" else 4 * _IMAGE)
    }
    if images:
        log.warning(
            "replay %s stores image fields whole; create it with frames=%s to send and store each frame once",
            quote(name),
            quote(images),
        )
    return True


def _blocks(columns: Sequence[Array], size: int) -> Iterator[Sequence[Array]]:
    """The columns in runs of rows, each of `size` bytes at most, or of one row."""
    count = len(columns[0])
    step = max(size * count // sum([column.nbytes for column in columns]), 1)
    for start in range(0, count, step):
        yield [column[start : start + step] for column in columns] if step < count else columns


def _priorities(given: Any, count: int) -> Array:
    priorities = _vector("priorities", given, "fiu", count).astype(FLOAT64.dtype, copy=False)
    if count:
        check_priorities(priorities)
    return priorities


def _vector(name: str, given: Any, kinds: str, count: int | None) -> Array:
    """A list, an array or a tensor on any device, as a 1-d array."""
    if type(given) is not np.ndarray:
        if leaves.is_tensor(given):
            given = given.detach().cpu()
            given = (given.double() if given.is_floating_point() else given).numpy()
        try:
            given = np.asarray(given)
        except (ValueError, TypeError, RuntimeError) as error:
            raise Invalid(f"{name} must be a list, an array or a tensor of numbers: {error}") from None
    if given.dtype.kind not in kinds and given.size:
        raise Invalid(f"{name} must be {'numbers' if 'f' in kinds else 'integers'}, not {given.dtype}")
    vector: Array = given[:, 0] if given.shape[1:] == (1,) else given
    if vector.ndim != 1 or count not in (None, len(vector)):
        raise Invalid(f"{name} has shape {given.shape}, but must have shape ({'n' if count is None else count},)")
    return vector
