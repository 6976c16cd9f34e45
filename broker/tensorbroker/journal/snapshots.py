"""One resource as it was at one moment, given out as the journal's records, a few at a time, while it goes on changing.

A snapshot copies nothing at first. It watches its resource, and keeps only what a write would take from under it.
That is `held`, and is given out ahead of the rest. The loop's thread owns every snapshot.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorbroker.core.chores import STEP
from tensorbroker.core.effects import EntryKey, Stored
from tensorbroker.core.queue.queue import Queue
from tensorbroker.core.queue.runs import Run
from tensorbroker.core.replay import pages
from tensorbroker.core.replay.storage import value_of
from tensorbroker.core.replay.table import Table
from tensorbroker.core.resource import Resource
from tensorbroker.core.store import Store
from tensorbroker.core.watcher import Watched, Watcher
from tensorbroker.core.weights import Weights
from tensorbroker.journal import folder
from tensorbroker.journal.log import SMALLEST_FILE
from tensorbroker.journal.records import FIRST_FORMAT, STEPS_FORMAT, Draft
from tensorbroker.journal.repair import identity_of
from tensorbroker.journal.table import rows_record, state_record
from tensorbroker.wire import CHUNK, Array, Header, Value

Entries = Iterator[tuple[EntryKey, Stored]]

_ENTRY_COST = CHUNK // STEP  # An entry takes the loop as long as so many bytes of a table do.
_ROW_COST = 16  # So does a row of a table, beside its own bytes.
_INDEX_BYTES = 64  # A copy of a dict takes about so many bytes for each key.
_LEAST_RECORDS, _SMALLEST_PAGE = 64, 32 << 10  # After a restore, the frames of one record can only be evicted together.
_MASS = -1  # This stands for the masses among the indices of a table's fields.


class Piece(NamedTuple):
    suffix: str
    record: Draft
    cost: int  # It takes the loop as long as so many bytes of a table do.


class Snapshot(Watcher):
    """A volume that is being copied. Its last record is `closing`, which is there to carry the receipts."""

    def __init__(self, resource: Resource | None, origin: int, on_growth: Callable[[], None]) -> None:
        """`on_growth` is called when `held` has grown, and may close the snapshot."""
        self.resource, self.identity = resource, identity_of(resource)
        self.volume = folder.volume_name(resource.kind if resource else folder.OWN, origin)
        self.format = FIRST_FORMAT
        self.closing: tuple[str, Header] = ".log", _change([])
        self._held, self._on_growth = 0, on_growth
        self._undo = contextlib.ExitStack()

    @property
    def held(self) -> int:
        """The bytes that would be free without this snapshot."""
        return self._held

    @property
    def progress(self) -> float:
        """The share of the resource that has been given out."""
        return 0.0

    def take(self) -> Piece | None:
        """The next record, or None if only `closing` is left."""
        raise NotImplementedError

    def close(self) -> None:
        self._undo.close()

    def _watch(self, watched: Watched) -> None:
        def stop() -> None:
            watched.watchers = tuple(each for each in watched.watchers if each is not self)

        watched.watchers += (self,)
        self._undo.callback(stop)

    def _hold(self, size: int) -> None:
        self._held += size
        self._on_growth()


class KeyedSnapshot(Snapshot):
    """Entries that never change, so that it is enough to keep them alive."""

    def __init__(
        self, resource: Resource | None, origin: int, on_growth: Callable[[], None], entries: Entries, count: int
    ) -> None:
        super().__init__(resource, origin, on_growth)
        self._entries, self._count, self._taken = entries, count, 0

    @property
    def progress(self) -> float:
        return self._taken / max(self._count, 1)

    def take(self) -> Piece | None:
        listed, values, size = [], list[Value](), 0
        for key, (info, own) in self._entries:
            listed.append((key, info, len(own)))
            values += own
            size += len(str(key)) + sum(value.size + len(value.layout) for value in own)
            if size >= SMALLEST_FILE or len(listed) >= STEP // 2:
                break
        self._taken += len(listed)
        return Piece(".log", Draft.of(_change(listed), values), size + _ENTRY_COST * len(listed)) if listed else None

    def close(self) -> None:
        self._entries = iter(())  # A generator may refer to this snapshot, and nothing collects a long-lived cycle.
        super().close()


class WeightsSnapshot(KeyedSnapshot):
    """The version is one record, which goes at once. So it outlives its successor only as it does for any fetch."""

    def __init__(self, weights: Weights, on_growth: Callable[[], None]) -> None:
        entries: dict[EntryKey, Stored] = {}
        if weights.newest.stamp is not None:
            lineage, version = weights.newest.stamp
            entries[0 if lineage == weights.origin else lineage] = Stored(version, weights.newest.values)
        super().__init__(weights, weights.origin, on_growth, iter(entries.items()), len(entries))


class StoreSnapshot(KeyedSnapshot):
    """It shares the store's dicts until they change. Shared buffers are left out, as they are of the journal."""

    def __init__(self, store: Store, on_growth: Callable[[], None]) -> None:
        super().__init__(store, store.origin, on_growth, iter(()), len(store.entries))
        self._store, self._shared, self._parts = store, store.entries, list(store.entries.parts)
        self._revision, self._bytes = store.revision, store.account.bytes
        self._undo.callback(self._dispose)
        items = self._undo.enter_context(store.entries.snapshot())
        self._entries = ((key, Stored(None, (entry.value,))) for key, entry in items if not entry.live)
        self._watch(store)

    @property
    def held(self) -> int:
        is_cleared = self._store.entries is not self._shared
        return self._bytes if is_cleared else self._held

    def before_replace(self, keys: Iterable[str]) -> None:
        old = (entry for entry in map(self._store.entries.get, keys) if entry and entry.revision <= self._revision)
        if size := sum(self._store.budget.footprint(entry.value) for entry in old):
            self._hold(size)

    def _dispose(self) -> None:
        for part in self._parts:
            if not (self._shared.is_shared(part) or any(part is each for each in self._store.entries.parts)):
                self._store.context.chores.dispose(part, lambda entry: entry.value.size)


class QueueSnapshot(KeyedSnapshot):
    """The items that were not yet acknowledged, whoever held them."""

    def __init__(self, queue: Queue, on_growth: Callable[[], None]) -> None:
        super().__init__(queue, queue.origin, on_growth, self._items(), queue.items.count)
        self._context, self._overhead = queue.context, queue.budget.overhead
        self._queued = queue.items.runs.copy()  # These runs are yet to be given out, and are still in the queue.
        self._gone: dict[int, Run] = {}  # The queue has let go of these.
        self._held = _INDEX_BYTES * len(self._queued)
        self._undo.callback(self._context.chores.dispose, self._queued)
        self._undo.callback(self._context.chores.dispose, self._gone, lambda run: run.nbytes)
        self._watch(queue.items)

    def after_cut(self, first: Run, rest: Run) -> None:
        if first.id in self._queued:
            self._queued[first.id], self._queued[rest.id] = first, rest

    def after_remove(self, run: Run) -> None:
        if self._queued.pop(run.id, None):
            self._gone[run.id] = run
            self._hold(self._footprint(run))

    def _items(self) -> Entries:
        while self._gone or self._queued:
            is_gone = bool(self._gone)
            run = (self._gone or self._queued).popitem()[1]
            self._held -= self._footprint(run) * is_gone
            # The list is made at once, since the queue may cut the run between two of its items.
            items = [(run.id + index, run.item(index, self._context.limits)) for index in range(run.count)]
            yield from ((item_id, Stored(run.version, (item,))) for item_id, item in items)

    def _footprint(self, run: Run) -> int:
        return run.nbytes + len(run.value.layout) + self._overhead


class TableSnapshot(Snapshot):
    """The items are copied oldest first, and those that an insert would evict before their turn are copied then.

    An item that is updated before its turn is copied with the update. A record in the log of priorities, which recovery
    reads after all the rows, then puts back what it had.
    """

    def __init__(self, table: Table, on_growth: Callable[[], None]) -> None:
        table.catch_up()
        super().__init__(table, table.origin, on_growth)
        self.identity["backup"] = True
        self.closing = ".pri", state_record(table)
        self._selector, self._unpaced = table.selector, table.limiter.unpaced
        self._first = self._next = table.inserted - table.size  # The items before `_next` have been copied.
        self._end = table.inserted
        self._backlog: deque[Piece] = deque()
        self._changed: dict[int, Array] = {}  # For each field, this says which items have had it put back.
        self._lacking: Array | None = None  # This says which steps had no mass, which no record can put back.
        if table.wire_revision > 1 or self._unpaced:
            self.format = STEPS_FORMAT
        if table.storage is not None:
            self._storage, self._largest_page = table.storage, CHUNK
            if table.settings["frames"]:
                self._largest_page = max(table.storage.stored_bytes // _LEAST_RECORDS, _SMALLEST_PAGE)
            self._watch(table.storage)

    @property
    def progress(self) -> float:
        return (self._next - self._first) / max(self._end - self._first, 1)

    def take(self) -> Piece | None:
        if not self._backlog:
            if (start := self._next) == self._end:
                return None
            page = self._copy_page(CHUNK)
            return page._replace(cost=page.cost + _ROW_COST * (self._next - start))
        self._held -= self._backlog[0].cost
        return self._backlog.popleft()

    def before_evict(self, first: int) -> None:
        pieces = []
        while self._next < min(first, self._end):  # Whole pages are copied, so that most small inserts copy nothing.
            pieces.append(self._copy_page(SMALLEST_FILE))
        self._keep(pieces)

    def before_update(self, numbers: Array) -> None:
        numbers = self._first_changes(_MASS, numbers)
        masses = self._selector.masses_of(numbers)
        assert masses is not None
        self.after_default(numbers[np.isnan(masses)])
        if len(numbers):
            self._keep([_piece(".pri", {"type": "masses", "count": len(numbers)}, [value_of([numbers, masses])])])

    def before_assign(self, numbers: Array, fields: Iterable[int]) -> None:
        pieces = []
        for field in fields:
            if len(own := self._first_changes(field, numbers)):
                value = value_of([own, self._storage.ring.column(field, own % self._storage.slots)])
                pieces.append(_piece(".pri", {"type": "fields", "count": len(own), "fields": [field]}, [value]))
                self.format = STEPS_FORMAT
        self._keep(pieces)

    def after_default(self, numbers: Array) -> None:
        if len(numbers := self._uncopied(numbers)):
            self._first_changes(_MASS, numbers)
            self._lacking = self._new_flags() if self._lacking is None else self._lacking
            self._lacking[numbers - self._first] = True

    def _uncopied(self, numbers: Array) -> Array:
        found: Array = numbers[(numbers >= self._next) & (numbers < self._end)]
        return found

    def _first_changes(self, field: int, numbers: Array) -> Array:
        """Those of some items that are yet to be copied, and have never had this field changed. Now they have."""
        if not len(numbers := self._uncopied(numbers)):
            return numbers
        if field not in self._changed:
            self._changed[field] = self._new_flags()
        unchanged: Array = numbers[~self._changed[field][numbers - self._first]]
        self._changed[field][unchanged - self._first] = True
        return unchanged

    def _new_flags(self) -> Array:
        self._held += self._end - self._first
        return np.zeros(self._end - self._first, bool)

    def _keep(self, pieces: list[Piece]) -> None:
        if pieces:
            self._backlog += pieces
            self._hold(sum(piece.cost for piece in pieces))

    def _copy_page(self, size: int) -> Piece:
        start = self._next
        self._next = stop = start + pages.fitting(self._storage, start, self._end, min(size, self._largest_page))
        masses = self._selector.masses_of(np.arange(start, stop))
        if masses is not None and self._lacking is not None:
            masses[self._lacking[start - self._first : stop - self._first]] = np.nan
        return _piece(
            ".log", *rows_record(start, self._storage.export(start, stop), masses, self._first, self._unpaced)
        )


_KINDS: dict[str, Any] = {
    "replay": TableSnapshot,
    "queue": QueueSnapshot,
    "store": StoreSnapshot,
    "weights": WeightsSnapshot,
}


def snapshot_of(resource: Resource, on_growth: Callable[[], None]) -> Snapshot:
    snapshot: Snapshot = _KINDS[resource.kind](resource, on_growth)
    return snapshot


def _change(entries: list[Any]) -> Header:
    return {"type": "change", "set": entries, "drop": []}


def _piece(suffix: str, header: Header, values: list[Value]) -> Piece:
    record = Draft.of(header, values)
    return Piece(suffix, record, record.size + 4 * _ENTRY_COST)
