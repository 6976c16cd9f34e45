"""A replay table: its requests, checked and held to the rate limiter. An item's id is its number plus `first_id`."""

import math
from itertools import chain
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, LimitExceeded
from tensorbroker.core.replay.batch import Batch
from tensorbroker.core.replay.rate_limiter import RateLimiter
from tensorbroker.core.replay.selectors import Selector, Uniform
from tensorbroker.core.replay.selectors.prioritized import Prioritized
from tensorbroker.core.replay.staging import Staging
from tensorbroker.core.replay.storage import Rows, Storage, dimensions, value_of
from tensorbroker.core.replay.timeline import Timeline
from tensorbroker.core.resource import Outcome, Resource, Scope, Wait, ago, declared
from tensorbroker.images import codec
from tensorbroker.images.store import UnknownImage
from tensorbroker.protocol import Meter, Reply, Request, RequestEvent, Session, Settings, integer, number
from tensorbroker.protocol.settings import check_priorities, misplaced, require_prioritized
from tensorbroker.wire import CHUNK, FLOAT64, INT64, Array, Value, schema_of
from tensorbroker.wire.schema import SAMPLE_INFO, split

WRONG_VERB = "a shard is sampled with replay.draw, and any other table with replay.sample"

_PERCENTILES = 0, 1, 10, 50, 90, 99, 100
_DESCRIBED, _SURVEYED = 100_000, 512  # So many items' priorities stand for all in `describe`, and in the stats.
_NO_ITEMS = Uniform(0, 0.0)


class Table(Resource):
    """A storage and a selector, which only the table keeps in step. Both are allocated when its fields are fixed."""

    kind = "replay"

    def __init__(self, name: str, settings: Settings, namespace: Scope, now: float, share: Settings) -> None:
        super().__init__(name, settings, namespace, now)
        self._share = share  # A shard's capacity and limits are only its share of those in `settings`.
        self.limiter = RateLimiter(share["min_size"], share["samples_per_insert"], share["slack"])
        self.storage: Storage | None = None
        self.selector: Selector = _NO_ITEMS
        self._staging = Staging(())
        self.sampled = 0
        self.inserts, self.samples, self._updates = Meter(now), Meter(now), Meter(now)
        self._skipped_updates = 0
        self._timeline = Timeline(now)
        if like := settings.pop("like", None):
            self._allocate(like)

    @property
    def size(self) -> int:
        return 0 if self.storage is None else min(len(self.storage) + self._staging.count, self.storage.slots)

    @property
    def inserted(self) -> int:
        return 0 if self.storage is None else self.storage.end + self._staging.count

    @property
    def first_id(self) -> int:
        return self.origin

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
        self.context.skip_origins(self.origin + self.inserted)  # The table may have filled faster than the clock ticks.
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
        share, schema = self._share, schema_of(data, self.context.limits)
        image_codec = codec.codec_for(schema, share["frames"], share["compress"])
        selector = Prioritized if share["alpha"] else Uniform
        slots, slot_bytes = dimensions(image_codec, share, selector.BYTES_PER_SLOT)
        size, what = slots * slot_bytes, f"{self}, with {slots:,} items of {slot_bytes:,} bytes,"
        self.context.budget.require(size, what)
        try:
            storage = Storage(image_codec, slots, slot_bytes, share["max_bytes"], self.account)
            self.selector = selector(slots, share["alpha"])
        except (MemoryError, ValueError):
            raise LimitExceeded(f"{what} needs {size:,} bytes, which the system refused") from None
        self.storage, self.schema, self._staging = storage, schema.data, Staging(image_codec.columns)
        self.account.charge(size, fresh=True)
        return storage

    def append(self, rows: Rows, masses: Array | None, highest: float = 0, writer: Any = None, floor: int = 0) -> None:
        """Stores items, and tells the selector which came and went. If it raises, nothing has changed."""
        storage = self.storage
        assert storage is not None
        first, start = storage.first, storage.end
        storage.append(rows, writer, floor)
        if storage.first > first:
            self.selector.evict(first, storage.first, storage.end)
        self.selector.add(start, storage.end, masses, highest)

    def evict(self, first: int) -> None:
        """Evicts the items before this one."""
        if self.storage is not None and first > self.storage.first:
            self.selector.evict(self.storage.first, first, self.storage.end)
            self.storage.first = first

    def catch_up(self) -> None:
        self.context.behind.pop(self, None)
        for columns, prioritized in self._staging.take():
            priorities = columns.pop() if prioritized else None
            highest = 0.0 if priorities is None else check_priorities(priorities)
            self.append(Rows(columns), self.selector.masses_for(priorities, len(columns[0])), highest)

    def handle(self, request: Request, now: float) -> Outcome:
        if request.verb == "insert":
            return self.on_insert(request, now)
        if self._staging.count:
            self.catch_up()
        return super().handle(request, now)

    def on_open(self, request: Request, now: float) -> Outcome:
        if offered := request.args.get("schema"):
            self.require_schema(offered)
        return Reply({"settings": self.settings, "schema": self.schema})

    def on_len(self, request: Request, now: float) -> Outcome:
        return Reply({"len": self.size})

    def on_insert(self, request: Request, now: float) -> Outcome:
        self.require_running()
        args, (value,) = request.args, declared(request, 1, trees=False)
        count, prioritized = integer("the field 'count'", args["count"]), args.get("prioritized")
        self.context.limits.check("sample_bytes", 8 * count, "bytes of priorities in one insert")
        if count > 1:  # The schema bounds one item, which may be of the full size and still bring its priority.
            self.context.limits.check("value_bytes", value.size, "bytes in one value")
        if prioritized:
            require_prioritized(self.name, self.settings)
        storage = self.require_schema(args["schema"])
        start = self.inserted
        if not self.limiter.may_insert(start, self.sampled):
            return Wait("insert")
        if request.values is None:
            return RequestEvent.PULL
        # A journal needs a record for each insert, and images may turn out to be missing.
        is_plain = not (storage.codec.groups or args.get("sections") or self.context.change_log.keeps_values)
        turns_over = start + count - storage.slots > self.selector.turnover_ends
        if is_plain and not turns_over and self._staging.add(value, count, bool(prioritized)):
            self.context.fall_behind(self)
            if self._staging.is_full:
                self.catch_up()
        elif event := self._write(request, value, storage, count):
            return event
        self.inserts.add(count, now)
        self._timeline.add(start, start + count, start + count - self.size, now)
        return Reply()

    def _write(self, request: Request, value: Value, storage: Storage, count: int) -> RequestEvent | None:
        self.catch_up()
        form, args, prioritized = storage.codec, request.args, request.args.get("prioritized")
        columns, groups = form.split(value, form.columns + [FLOAT64] * bool(prioritized), count, args.get("sections"))
        priorities = columns.pop() if prioritized else None
        highest = 0.0 if priorities is None else check_priorities(priorities)
        for images, group in zip(groups, form.groups, strict=True):
            codec.check(images, group, form.compress)
        masses = self.selector.masses_for(priorities, count)
        try:
            self.append(Rows(columns, groups), masses, highest, request.session, args.get("floor") or 0)
        except UnknownImage:
            if args.get("whole"):
                raise Invalid("an item refers to a frame that its insert does not carry") from None
            return RequestEvent.ASK_AGAIN
        self.context.change_log.of(self).insert(columns, masses)
        return None

    def on_sample(self, request: Request, now: float) -> Outcome:
        count, beta = integer("the batch size", request.args["count"]), number("beta", request.args["beta"])
        self.require_running()
        storage = self.storage
        if storage is None or not self.limiter.may_sample(storage.end, self.sampled):
            return Wait("sample")
        batch = Batch(self, storage, SAMPLE_INFO, count)
        self.count_samples(count, now)
        if batch.is_large:
            return batch.gather_in_steps(self.selector, self.first_id, beta, request.session, now)
        slots, *chances = self.selector.draw(count, beta, storage.first, storage.end)
        return batch.gather(slots, self.first_id, chances, request.session, now)

    def on_update(self, request: Request, now: float) -> Outcome:
        count, (value,) = integer("the field 'count'", request.args["count"]), declared(request, 1, trees=False)
        require_prioritized(self.name, self.settings)
        self.context.limits.check("value_bytes", value.size, "bytes in one value")
        if request.values is None:
            return RequestEvent.PULL
        ids, priorities = split(value, [INT64, FLOAT64], count)
        highest = check_priorities(priorities)
        numbers = ids - self.first_id
        live = (numbers >= self.inserted - self.size) & (numbers < self.inserted)
        if not live.all():
            numbers, priorities = numbers[live], priorities[live]
            highest = float(priorities.max(initial=0))
        if len(numbers):
            masses = self.selector.masses_for(priorities, len(numbers))
            assert masses is not None
            self.selector.update(numbers, masses, highest)
            self.context.change_log.of(self).reprioritize(numbers, masses)
        self._updates.add(len(numbers), now)
        self._skipped_updates += count - len(numbers)
        return Reply()

    def on_weigh(self, request: Request, now: float) -> Outcome:
        """What a learner must know of each shard before it draws."""
        self.require_running()
        (mass, highest, told), last = self.selector.weigh(), self.inserts.last
        figures = {
            "size": self.size,
            "mass": mass,
            "inserted": self.inserted,
            "balance": float(self.limiter.balance(self.inserted, self.sampled)),
            "idle": None if last is None else now - last,
            "highest": highest,
            "told": told,
            "limits": [self.settings[name] for name in ("min_size", "samples_per_insert", "slack")],
            "item_bytes": self.storage.schema.item_bytes if self.storage else 0,
        }
        return Reply(figures)

    def on_draw(self, request: Request, now: float) -> Outcome:
        raise Invalid(WRONG_VERB)

    def count_samples(self, count: int, now: float) -> None:
        self.sampled += count
        self.samples.add(count, now)

    def peek(self, start: int, count: int) -> Reply:
        self.catch_up()
        storage = self.storage
        if not storage or start >= storage.end:
            return Reply({"count": 0})
        start, most = max(start, storage.first), max(1, CHUNK // (storage.schema.item_bytes + 16))
        numbers = np.arange(start, min(start + min(count, most), storage.end))
        columns, groups = storage.rows(numbers % storage.slots)
        priorities = self.selector.priorities_of(numbers)
        arrays = [numbers + self.first_id, *([] if priorities is None else [priorities]), *columns, *chain(*groups)]
        page = {"count": len(numbers), "next": start + len(numbers), "schema": self.schema, "settings": self.settings}
        return Reply({**page, "sections": codec.section_sizes(groups)}, [value_of(arrays)])

    def describe(self) -> dict[str, Any]:
        self.catch_up()
        first, end = self.inserted - self.size, self.inserted
        is_large = self.size > _DESCRIBED
        numbers = np.random.default_rng().integers(first, end, _DESCRIBED) if is_large else np.arange(first, end)
        if first == end or (priorities := self.selector.priorities_of(numbers)) is None:
            return {}
        found = np.percentile(priorities, _PERCENTILES).tolist()
        return {"priorities": {f"p{rank}": value for rank, value in zip(_PERCENTILES, found, strict=True)}}

    def explain(self, request: Request, now: float) -> str:
        limiter, last_insert = self.limiter, ago(self.inserts.last, now, "insert")
        if self.inserted < limiter.min_size:
            return f"{self} holds {self.size:,} of min_size {limiter.min_size:,}; {last_insert}"
        balance = limiter.balance(self.inserted, self.sampled)
        side, last = ("behind", ago(self.samples.last, now, "sample")) if balance > 0 else ("ahead of", last_insert)
        return (
            f"the rate limiter holds {self}: its learners are {abs(balance):,.0f} samples {side} "
            f"samples_per_insert {limiter.samples_per_insert:g}, with slack {limiter.slack:,.0f}; {last}"
        )

    def stats(self, now: float) -> dict[str, Any]:
        self.catch_up()
        storage = self.storage
        raw, stored = (0, 0) if storage is None else (self.size * storage.schema.item_bytes, storage.stored_bytes)
        limiter, first = self.limiter, self.inserted - self.size
        oldest_age, mean_age = self._timeline.ages(first, self.inserted, now)
        return {
            "size": self.size,
            "capacity": self._share["capacity"] if storage is None else storage.slots,
            "max_bytes": self._share["max_bytes"],
            "shard": self.settings["shard"] and list(self.settings["shard"]),
            "fields": {} if storage is None else storage.schema.describe(),
            "raw_bytes": raw,
            "stored_bytes": stored,
            "compression_ratio": raw / stored if stored else 1.0,
            "inserts": self.inserted,
            "insert_rate": self.inserts.rate(now),
            "samples": self.sampled,
            "sample_rate": self.samples.rate(now),
            "updates": self._updates.total,
            "skipped_updates": self._skipped_updates,
            "evictions": first,
            "oldest_age": oldest_age,
            "mean_age": mean_age,
            "replay_ratio": self.sampled / self.inserted if self.inserted else 0.0,
            "min_size": limiter.min_size,
            "samples_per_insert": limiter.samples_per_insert,
            "slack": limiter.slack,
            "balance": None if limiter.slack is None else limiter.balance(self.inserted, self.sampled),
            "priorities": self._spread(first, self.inserted) if storage else None,
        }

    def _spread(self, first: int, end: int) -> dict[str, float] | None:
        """The least, the median and the highest priority, among evenly spaced items."""
        stride = math.ceil((end - first) / _SURVEYED) | 1  # An even stride would keep in step with the batches.
        if (priorities := self.selector.priorities_of(np.arange(first, end, stride))) is None:
            return None
        least, median, most = np.sort(priorities)[[0, len(priorities) // 2, -1]].tolist()
        return {"min": least, "median": median, "max": most}
