"""A replay table: its requests, checked and held to the rate limiter. An item's id is its number plus `first_id`."""

from typing import Any

from tensorbroker._errors import Invalid, LimitExceeded, quote
from tensorbroker.core.replay import pages, reports
from tensorbroker.core.replay.batch import Batch
from tensorbroker.core.replay.episodes import Writers
from tensorbroker.core.replay.rate_limiter import RateLimiter
from tensorbroker.core.replay.selectors import Selector, Uniform
from tensorbroker.core.replay.selectors.prioritized import Prioritized
from tensorbroker.core.replay.selectors.windows import PrioritizedWindows, UniformWindows
from tensorbroker.core.replay.staging import Staging
from tensorbroker.core.replay.storage import Rows, Storage, dimensions
from tensorbroker.core.replay.timeline import Timeline
from tensorbroker.core.resource import Outcome, Resource, Scope, Wait, ago, declared
from tensorbroker.images import codec
from tensorbroker.images.store import UnknownImage
from tensorbroker.protocol import Meter, Reply, Request, RequestEvent, Session, Settings, integer, list_of, number
from tensorbroker.protocol.revisions import ADDED, TEXT
from tensorbroker.protocol.settings import check_priorities, check_step_priorities, misplaced, require_prioritized
from tensorbroker.protocol.steps import require_steps, why_no_window
from tensorbroker.wire import CHUNK, FLOAT64, INT64, Array, Header, Value, schema_of
from tensorbroker.wire.schema import SAMPLE_INFO, split

WRONG_VERB = "a shard is sampled with replay.draw, and any other table with replay.sample"

_NO_ITEMS = Uniform(0, 0.0)
_SELECTORS = (Uniform, Prioritized), (UniformWindows, PrioritizedWindows)


class Table(Resource):
    """A storage and a selector, which only the table keeps in step. Both are allocated when its fields are fixed."""

    kind = "replay"

    def __init__(self, name: str, settings: Settings, namespace: Scope, now: float, share: Settings) -> None:
        super().__init__(name, settings, namespace, now)
        self._share = share  # A shard's capacity and limits are only its share of those in `settings`.
        self.length: int | None = settings.get("length")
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
        if missing := set(share.get("ragged") or ()).difference(schema.names[field] for field in schema.ragged):
            raise Invalid(f"ragged names {quote(min(missing))}, but these items have no such ragged field")
        selector = _SELECTORS[bool(self.length)][bool(share["alpha"])]
        seed = [share["seed"], *(share["shard"] or ())] if "seed" in share else None
        slots, slot_bytes = dimensions(image_codec, share, selector.BYTES_PER_SLOT)
        size, what = slots * slot_bytes, f"{self}, with {slots:,} items of {slot_bytes:,} bytes,"
        self.context.budget.require(size, what)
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
    ) -> Array | None:
        """Stores items, and tells the selector which came and went. If it raises, nothing has changed.

        Returns the starts of any windows that have taken the default priority.
        """
        storage = self.storage
        assert storage is not None
        first, start = storage.first, storage.end
        starts = storage.append(rows, writer, floor, staged)
        if storage.first > first:
            self.selector.evict(first, storage.first, storage.end)
        self.selector.add(start, storage.end, masses, highest)
        return self.selector.complete(starts) if starts is not None and len(starts) else None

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
        require_steps(self.name, self.length, bool(args.get("steps")))
        storage = self.require_schema(args["schema"])
        start = self.inserted
        if not (args.get("unpaced") or self.limiter.may_insert(start, self.sampled) or self._lacks_windows()):
            return Wait("insert")
        if request.values is None:
            return RequestEvent.PULL
        if self._may_stage(storage, args, count) and self._staging.add(
            value, count, bool(prioritized), request.session
        ):
            self.context.fall_behind(self)
            if self._staging.is_full:
                self.catch_up()
        elif event := self._write(request, value, storage, count):
            return event
        if args.get("unpaced"):
            self.limiter.excuse(start, start + count)
        self.inserts.add(count, now)
        self._timeline.add(start, start + count, start + count - self.size, now)
        return Reply()

    def _lacks_windows(self) -> bool:
        if self.length:
            self.catch_up()
        return bool(self.length and not self.choices)

    def _may_stage(self, storage: Storage, args: Header, count: int) -> bool:
        """A journal needs a record for each insert, images may turn out to be missing, and episodes may lack room."""
        if storage.codec.groups or args.get("sections") or self.context.change_log.keeps_values:
            return False
        staged = self._staging.count + count
        turns_over = storage.end + staged - storage.slots > self.selector.turnover_ends
        return not turns_over and (storage.episodes is None or storage.episodes.has_room_for(staged))

    def _write(self, request: Request, value: Value, storage: Storage, count: int) -> RequestEvent | None:
        self.catch_up()
        form, args, prioritized = storage.codec, request.args, request.args.get("prioritized")
        columns, groups = form.split(
            value, storage.columns + [FLOAT64] * bool(prioritized), count, args.get("sections")
        )
        priorities = columns.pop() if prioritized else None
        highest = (
            0.0 if priorities is None else (check_step_priorities if self.length else check_priorities)(priorities)
        )
        for images, group in zip(groups, form.groups, strict=True):
            codec.check(images, group, form.compress, columns)
        masses = self.selector.masses_for(priorities, count)
        try:
            starts = self.append(Rows(columns, groups), masses, highest, request.session, args.get("floor") or 0)
        except UnknownImage:
            if args.get("whole"):
                raise Invalid("an item refers to a frame that its insert does not carry") from None
            return RequestEvent.ASK_AGAIN
        self.context.change_log.of(self).insert(columns, masses)
        if starts is not None and len(starts) and (defaults := self.selector.masses_of(starts)) is not None:
            self.context.change_log.of(self).reprioritize(starts, defaults)
        return None

    def on_sample(self, request: Request, now: float) -> Outcome:
        count, beta = integer("the batch size", request.args["count"]), number("beta", request.args["beta"])
        self.require_running()
        storage = self.storage
        if storage is None or not self.limiter.may_sample(storage.end, self.sampled) or not self.choices:
            return Wait("sample")
        batch = Batch(self, storage, self.first_id, SAMPLE_INFO, count)
        if batch.is_large:
            reply: Outcome = batch.gather_in_steps(self.selector, beta, request.session, now)
        else:
            starts, *chances = self.selector.draw(count, beta, storage.first, storage.end)
            reply = batch.gather(starts, chances, request.session, now)
        self.count_samples(count, now)
        return reply

    def on_update(self, request: Request, now: float) -> Outcome:
        count, (value,) = integer("the field 'count'", request.args["count"]), declared(request, 1, trees=False)
        require_prioritized(self.name, self.settings)
        self.context.limits.check("value_bytes", value.size, "bytes in one value")
        if request.values is None:
            return RequestEvent.PULL
        ids, priorities = split(value, [INT64, FLOAT64], count)
        highest = check_priorities(priorities)
        numbers, live = self._find(ids)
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

    def on_assign(self, request: Request, now: float) -> Outcome:
        count, (value,) = integer("the field 'count'", request.args["count"]), declared(request, 1, trees=False)
        fields, schema = list_of(int, request.args, "fields"), schema_of(request.args["schema"], self.context.limits)
        if not fields or len(set(fields)) < len(fields) or not set(fields) <= set(range(len(schema.columns))):
            raise Invalid(f"the field 'fields' must list some of {len(schema.columns):,} columns, not {quote(fields)}")
        self.context.limits.check("value_bytes", value.size, "bytes in one value")
        if request.values is None:
            return RequestEvent.PULL
        if set(fields) & set(schema.ragged):
            raise Invalid("a ragged field cannot be overwritten")
        ids, *columns = split(value, [INT64, *(schema.columns[field] for field in fields)], count)
        numbers, live = self._find(ids)
        if found := int(live.sum()):  # Otherwise the ids may be of an earlier table of this name, with other fields.
            storage = self.require_schema(schema.data)
            if not storage.codec.fixed.issuperset(fields):
                raise Invalid("a field of frames cannot be overwritten")
            if found < count:
                numbers, columns = numbers[live], [column[live] for column in columns]
            storage.assign(numbers, by_field := dict(zip(fields, columns, strict=True)))
            self.context.change_log.of(self).assign(numbers, by_field)
        self._updates.add(found, now)
        self._skipped_updates += count - found
        return Reply()

    def _find(self, ids: Array) -> tuple[Array, Array]:
        """The numbers that some ids stand for, and which of those items are here."""
        numbers = ids - self.first_id
        return numbers, (numbers >= self.inserted - self.size) & (numbers < self.inserted)

    def on_scan(self, request: Request, now: float) -> Outcome:
        start, count, size = (integer(name, request.args[name], least=0) for name in ("start", "count", "size"))
        stop = request.args.get("stop")
        reply = self._page(start, self.inserted if stop is None else stop, count, min(size, pages.LARGEST_PAGE))
        reply.result |= {"origin": self.origin, "first": self.inserted - self.size, "end": self.inserted}
        return reply

    def peek(self, start: int, count: int) -> Reply:
        self.catch_up()
        return self._page(start, self.inserted, count, CHUNK)

    def _page(self, start: int, stop: int, count: int, size: int) -> Reply:
        start = max(start, self.inserted - self.size)
        stop, reply = min(stop, start + count, self.inserted), Reply({"count": 0})
        if self.storage is not None and start < stop:
            reply = pages.page(self.storage, self.selector, self.first_id, start, stop, size)
        reply.result |= {"schema": self.schema, "settings": self.settings}
        return reply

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
            "item_bytes": self.storage.schema.item_bytes * (self.length or 1) if self.storage else 0,
            "windows": self._windows(),
        }
        return Reply(figures)

    def on_draw(self, request: Request, now: float) -> Outcome:
        raise Invalid(WRONG_VERB)

    def count_samples(self, count: int, now: float) -> None:
        steps = count * (self.length or 1)
        self.sampled += steps
        self.samples.add(steps, now)

    def describe(self) -> dict[str, Any]:
        self.catch_up()
        found = self.storage and reports.percentiles(self.storage, self.selector)
        return {"priorities": found} if found else {}

    def explain(self, request: Request, now: float) -> str:
        limiter, last_insert = self.limiter, ago(self.inserts.last, now, "insert")
        if self.inserted < limiter.min_size:
            return f"{self} holds {self.size:,} of min_size {limiter.min_size:,}; {last_insert}"
        if not self.choices and (windows := self._windows()):
            return (
                f"{self} holds {self.size:,} steps and no window: {why_no_window(windows, self.inserted > self.size)}"
            )
        balance = limiter.balance(self.inserted, self.sampled)
        side, last = ("behind", ago(self.samples.last, now, "sample")) if balance > 0 else ("ahead of", last_insert)
        return (
            f"the rate limiter holds {self}: its learners are {abs(balance):,.0f} samples {side} "
            f"samples_per_insert {limiter.samples_per_insert:g}, with slack {limiter.slack:,.0f}; {last}"
        )

    def stats(self, now: float) -> dict[str, Any]:
        self.catch_up()
        storage = self.storage
        raw, stored = (0, 0) if storage is None else (storage.raw_bytes, storage.stored_bytes)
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
            "priorities": reports.spread(storage, self.selector) if storage else None,
            "windows": self._windows(),
        }

    def _windows(self) -> dict[str, Any] | None:
        return reports.windows(self.settings, self.storage, self.selector)
