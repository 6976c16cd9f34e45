"""What a replay table holds, and how that changes. An item's id is its number plus `first_id` and any leap."""

from typing import NamedTuple

from tensorbroker._errors import Invalid, LimitExceeded, quote
from tensorbroker.core.replay.episodes import Writers
from tensorbroker.core.replay.leaps import Leaps
from tensorbroker.core.replay.rate_limiter import RateLimiter
from tensorbroker.core.replay.selectors import Selector, Uniform
from tensorbroker.core.replay.selectors.prioritized import Prioritized
from tensorbroker.core.replay.selectors.windows import PrioritizedWindows, UniformWindows
from tensorbroker.core.replay.staging import Staging
from tensorbroker.core.replay.storage import Rows, Storage, dimensions
from tensorbroker.core.replay.timeline import Timeline
from tensorbroker.core.resource import Resource, Scope
from tensorbroker.images import codec
from tensorbroker.protocol import Meter, Session, Settings
from tensorbroker.protocol.revisions import ADDED, TEXT
from tensorbroker.protocol.settings import check_priorities, misplaced
from tensorbroker.wire import Array, schema_of

_NO_ITEMS = Uniform(0, 0.0)
_SELECTORS = (Uniform, Prioritized), (UniformWindows, PrioritizedWindows)


class Skips(NamedTuple):
    """The calls, since the last update that was applied, of which every item was skipped."""

    calls: int
    items: int
    first: float
    last: float
    sender: Session
    evicted: bool  # The latest named items that had been here.


class Contents(Resource):
    """A storage and a selector, which only this class keeps in step. Both are allocated with the table's fields."""

    kind = "replay"

    def __init__(self, name: str, settings: Settings, namespace: Scope, now: float, share: Settings) -> None:
        super().__init__(name, settings, namespace, now)
        self.share = share  # A shard's capacity and limits are only its share of those in `settings`.
        self.length: int | None = settings.get("length")
        self.limiter = RateLimiter(share["min_size"], share["samples_per_insert"], share["slack"])
        self.storage: Storage | None = None
        self.selector: Selector = _NO_ITEMS
        self._staging = Staging(())
        self.leaps = Leaps()
        self.sampled = 0
        self.inserts, self.samples, self.updates = Meter(now), Meter(now), Meter(now)
        self.skipped_updates = 0
        self.skips: Skips | None = None
        self.timeline = Timeline(now)
        if like := settings.pop("like", None):
            self._allocate(like)

    @property
    def size(self) -> int:
        return 0 if self.storage is None else min(len(self.storage) + self._staging.count, self.storage.slots)

    @property
    def inserted(self) -> int:
        return 0 if self.storage is None else self.storage.end + self._staging.count

    @property
    def is_new(self) -> bool:
        return not self.inserted

    @property
    def first_id(self) -> int:
        return self.origin

    @property
    def choices(self) -> int:
        """How many items or windows can be drawn, of those that are not staged."""
        return 0 if self.storage is None else self.selector.choices(self.storage.first, self.storage.end)

    def accept(self, passed: Settings) -> None:
        if passed.get("shard") != self.settings["shard"]:
            raise Invalid(misplaced(str(self), self.settings["shard"], passed.get("shard")))
        if "like" in passed:
            super().accept({setting: value for setting, value in passed.items() if setting != "like"})
            self.require_schema(passed["like"])
        else:
            super().accept(passed)

    def forget(self, session: Session, now: float) -> None:
        if self.storage is not None:
            self.storage.images.writers.pop(session, None)

    def close(self) -> None:
        # The table may have filled faster than the clock ticks.
        self.context.skip_origins(self.origin + self.inserted + self.leaps.shift)
        self.context.chores.dispose({0: (self.storage, self.selector)}, lambda _: 1 << 20)
        self.storage, self.selector, self._staging = None, _NO_ITEMS, Staging(())

    def require_schema(self, data: bytes) -> Storage:
        """The first schema fixes the table's fields and allocates it. Later ones must agree."""
        if self.storage is None:
            storage = self._allocate(data)
            self.context.change_log.defined(self)
            return storage
        if data != self.schema:
            self.storage.schema.require(schema_of(data, self.context.limits))
        return self.storage

    def _allocate(self, data: bytes) -> Storage:
        share, schema = self.share, schema_of(data, self.context.limits)
        image_codec = codec.codec_for(schema, share["frames"], share["compress"])
        if missing := set(share.get("ragged") or ()).difference(schema.names[field] for field in schema.ragged):
            raise Invalid(f"ragged names {quote(min(missing))}, but these items have no such ragged field")
        selector = _SELECTORS[bool(self.length)][bool(share["alpha"])]
        seed = [share["seed"], *(share["shard"] or ())] if "seed" in share else None
        slots, slot_bytes = dimensions(image_codec, share, selector.BYTES_PER_SLOT)
        size, what = slots * slot_bytes, f"{self}, with {slots:,} items of {slot_bytes:,} bytes,"
        self.budget.require(size, what)
        try:
            storage = Storage(image_codec, slots, slot_bytes, share, self.account)
            self.selector = selector(slots, share["alpha"], seed)
        except (MemoryError, ValueError):
            raise LimitExceeded(f"{what} needs {size:,} bytes, which the system refused") from None
        self.storage, self.schema, self._staging = storage, schema.data, Staging(storage.columns)
        self.wire_revision = max(self.wire_revision, ADDED[TEXT] if schema.ragged else 1)
        self.account.charge(size, fresh=True)
        return storage

    def append(
        self,
        rows: Rows,
        masses: Array | None,
        highest: float = 0,
        writer: Session | None = None,
        floor: int = 0,
        staged: Writers = (),
        heaviest: slice | None = None,
    ) -> Array | None:
        """Stores items, and tells the selector which came and went. If it raises, nothing has changed.

        Returns the starts of any windows that have taken the default priority.
        """
        storage = self.storage
        assert storage is not None
        first, start = storage.first, storage.end
        starts = storage.append(rows, writer, floor, staged, heaviest)
        if storage.first > first:
            self.selector.evict(first, storage.first, storage.end)
            if storage.first > start:  # The later of these items have evicted the earlier.
                start, masses = storage.first, None if masses is None else masses[storage.first - start :]
        self.selector.add(start, storage.end, masses, highest)
        defaulted = self.selector.complete(starts) if starts is not None and len(starts) else None
        if defaulted is not None:
            for watcher in storage.watchers:
                watcher.after_default(defaulted)
        return defaulted

    def evict(self, first: int) -> None:
        """Evicts the items before this one."""
        if self.storage is not None and first > self.storage.first:
            self.selector.evict(self.storage.first, first, self.storage.end)
            self.storage.first = first

    def catch_up(self) -> None:
        self.context.behind.pop(self, None)
        for columns, priorities, writers in self._staging.take():
            highest = 0.0 if priorities is None else check_priorities(priorities)
            self.append(Rows(columns), self.selector.masses_for(priorities, len(columns[0])), highest, staged=writers)
