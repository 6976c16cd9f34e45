"""Turns batches and priorities into pipelined writes, for one table in one process."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._errors import Invalid, quote
from tensorbroker.client.channel import Channel
from tensorbroker.client.pipeline import WINDOW, Pipeline, Write
from tensorbroker.protocol.settings import check_priorities
from tensorbroker.wire import leaves
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.header import Header
from tensorbroker.wire.layout import place
from tensorbroker.wire.limits import ALIGN, CHUNK, SMALL
from tensorbroker.wire.schema import FLOAT64, INT64, Schema, infer, schema_of

_LIMITED_AHEAD = 8  # inserts that a writer may be ahead of a rate limiter

Opener = Callable[..., Header]
"""Opens the table, given a deadline and perhaps `schema=`, and returns its settings and schema."""


class _Table(NamedTuple):
    settings: dict[str, Any]
    schema: Schema | None
    headers: tuple[Header, Header]  # of inserts without priorities, and with


class Inserter:
    def __init__(self, channel: Channel, name: str, insert: Header, update: Header) -> None:
        self.inserts, self.updates = Pipeline(channel.link), Pipeline(channel.link)
        channel.pipelines += self.inserts, self.updates
        self.table: _Table | None = None  # as last seen
        self._channel, self._name = channel, name
        self._insert, self._update = insert, update

    def raise_failure(self) -> None:
        if self.inserts.failure or self.updates.failure:
            self.inserts.raise_failure()
            self.updates.raise_failure()

    def insert(self, opener: Opener, batch: Any, priorities: Any, deadline: float | None) -> None:
        try:
            table = self.table or self._learn(opener(deadline))
            count, columns = self._columns(table, batch, priorities)
        except Invalid:  # unless the table has been made anew since we last looked
            table = self._learn(opener(deadline))
            count, columns = self._columns(table, batch, priorities)
        if table.schema is None:
            table = self._learn(
                opener(deadline, schema=infer(batch, self._channel.link.outbox.limits, batched=True).data)
            )
        if not self.inserts.has_credit():
            self._channel.settle(self.inserts, self.inserts.has_credit, deadline)
        writes = self._writes(table.headers[priorities is not None], count, columns)
        if table.settings["samples_per_insert"] is not None:
            # A copy of the header is never joined with another, so the limiter overshoots by one insert at most.
            writes = [({**header}, *rest, max(size, WINDOW // _LIMITED_AHEAD)) for header, *rest, size in writes]  # type: ignore[misc]
        self.inserts.add(writes)

    def update(self, opener: Opener, ids: Any, priorities: Any, deadline: float | None) -> None:
        if self.table is None or not self.table.settings["alpha"]:
            self._require_prioritized(self._learn(opener(deadline)))
        ids = _vector("ids", ids, "iu", None).astype(INT64.dtype, copy=False)
        columns = [ids, _priorities(priorities, len(ids))]
        if not self.updates.has_credit():
            self._channel.settle(self.updates, self.updates.has_credit, deadline)
        self.updates.add(self._writes(self._update, len(ids), columns))

    def _learn(self, opened: Header) -> _Table:
        data = opened["schema"]
        plain, prioritized = ({**self._insert, "schema": data, "prioritized": flag} for flag in (False, True))
        schema = schema_of(data, self._channel.link.outbox.limits) if data else None
        self.table = table = _Table(opened["settings"], schema, (plain, prioritized))
        return table

    def _columns(self, table: _Table, batch: Any, priorities: Any) -> tuple[int, list[Array]]:
        schema = table.schema or infer(batch, self._channel.link.outbox.limits, batched=True)
        count, columns = schema.take(batch)
        if priorities is not None:
            self._require_prioritized(table)
            columns.append(_priorities(priorities, count))
        return count, columns

    def _require_prioritized(self, table: _Table) -> None:
        if not table.settings["alpha"]:
            raise Invalid(
                f"replay {quote(self._name)} samples uniformly (alpha=0) and takes no priorities; "
                "create it with alpha=0.6, say"
            )

    def _writes(self, header: Header, count: int, columns: Sequence[Array]) -> list[Write]:
        """Snapshots of the columns: small ones to be joined with their neighbours, large ones cut into chunks."""
        size = sum([column.nbytes for column in columns])
        if size < 2 * SMALL:
            return [(header, count, [column.tobytes() for column in columns], size)] if count else []
        step = max((CHUNK - ALIGN * len(columns)) * count // size, 1)
        writes: list[Write] = []
        for start in range(0, count, step):
            rows = [column[start : start + step] for column in columns]
            value = self._channel.snapshot(b"", place(column.nbytes for column in rows)[1], rows)
            writes.append((header, len(rows[0]), value, value.size))
        return writes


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
