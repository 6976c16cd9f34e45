"""A replay table: its requests, checked and held to the rate limiter. An item's id is its number plus `first_id`."""

from typing import TYPE_CHECKING, Any

from tensorbroker._errors import Invalid
from tensorbroker.core.replay import shard
from tensorbroker.core.replay.batch import Batch
from tensorbroker.core.replay.rate_limiter import RateLimiter
from tensorbroker.core.replay.selectors import Prioritized
from tensorbroker.core.replay.storage import Rows, Storage
from tensorbroker.core.replay.timeline import Timeline
from tensorbroker.core.resource import Again, Outcome, Pull, Resource, Wait, ago, declared
from tensorbroker.images import codec as framing
from tensorbroker.images.store import UnknownImage
from tensorbroker.protocol.meter import Meter
from tensorbroker.protocol.server_session import Reply, Request, Session
from tensorbroker.protocol.settings import (
    SHARD_SHIFT,
    Settings,
    check_priorities,
    integer,
    misplaced,
    number,
    require_prioritized,
    share_of,
)
from tensorbroker.wire.schema import FLOAT64, INT64, SAMPLE_INFO, schema_of, split

if TYPE_CHECKING:
    from tensorbroker.core.namespace import Namespace


class Table(Resource):
    kind = "replay"

    def __init__(self, name: str, settings: Settings, namespace: "Namespace", now: float) -> None:
        super().__init__(name, settings, namespace, now)
        self._share = share = share_of(settings)
        self.limiter = RateLimiter(share["min_size"], share["samples_per_insert"], share["slack"])
        self._shard_bits: int = settings["shard"][0] << SHARD_SHIFT if settings["shard"] else 0
        self.storage: Storage | None = None
        self.sampled = 0
        self.inserts, self.samples, self._updates = Meter(now), Meter(now), Meter(now)
        self._skipped_updates = 0
        self._timeline = Timeline(now)
        if like := settings.pop("like", None):
            self.require_schema(like)

    @property
    def size(self) -> int:
        return 0 if self.storage is None else len(self.storage)

    @property
    def inserted(self) -> int:
        return 0 if self.storage is None else self.storage.end

    @property
    def first_id(self) -> int:
        return self.origin + self._shard_bits

    def accept(self, passed: Settings) -> None:
        if passed.get("shard") != self.settings["shard"]:
            raise Invalid(misplaced(str(self), self.settings["shard"], passed.get("shard")))
        if "like" in passed:
            super().accept({setting: value for setting, value in passed.items() if setting != "like"})
            self.require_schema(passed["like"])
        else:
            super().accept(passed)

    def handle(self, request: Request, now: float) -> Outcome:
        match request.verb:
            case "insert":
                return self._insert(request, now)
            case "sample" if not self.settings["shard"]:
                return self._sample(request, now)
            case "update":
                return self._update(request, now)
            case "len":
                return Reply({"len": self.size})
            case "weigh":
                return shard.weigh(self, now)
            case "draw" if self.settings["shard"]:
                return shard.draw(self, request, now)
            case "sample" | "draw":
                raise Invalid("a shard is sampled with replay.draw, and any other table with replay.sample")
        if offered := request.args.get("schema"):
            self.require_schema(offered)
        schema = None if self.storage is None else self.storage.schema.data
        return Reply({"settings": self.settings, "schema": schema})

    def forget(self, session: Session, now: float) -> None:
        if self.storage is not None:
            self.storage.images.writers.pop(session, None)

    def require_schema(self, data: bytes) -> Storage:
        """The first schema fixes the table's fields and allocates it. Later ones must agree."""
        if self.storage is None:
            self.storage = Storage(self, schema_of(data, self.context.limits))
            self.context.change_log.defined(self)
        elif data != self.storage.schema.data:
            self.storage.schema.require(schema_of(data, self.context.limits))
        return self.storage

    def count_samples(self, count: int, now: float) -> None:
        self.sampled += count
        self.samples.add(count, now)

    def _insert(self, request: Request, now: float) -> Outcome:
        self.require_running()
        args, (value,) = request.args, declared(request, 1, trees=False)
        count, prioritized = integer("the field 'count'", args["count"]), args.get("prioritized")
        self.context.limits.check("sample_bytes", 8 * count, "bytes of priorities in one insert")
        if prioritized:
            require_prioritized(self.name, self.settings)
        storage = self.require_schema(args["schema"])
        if not self.limiter.may_insert(storage.end, self.sampled):
            return Wait("insert")
        if request.values is None:
            return Pull()

        form = storage.framing
        columns, groups = form.split(value, form.columns + [FLOAT64] * bool(prioritized), count, args.get("sections"))
        priorities = columns.pop() if prioritized else None
        highest = 0.0 if priorities is None else check_priorities(priorities)
        for images, group in zip(groups, form.groups, strict=True):
            framing.check(images, group, form.compress)
        masses = storage.sampler.masses(priorities, count)
        try:
            storage.append(Rows(columns, groups), masses, request.session, args.get("floor") or 0)
        except UnknownImage:
            if args.get("whole"):
                raise Invalid("an item refers to a frame that its insert does not carry") from None
            return Again()
        storage.sampler.note(highest)
        self.context.change_log.inserted(self, columns, masses)
        self.inserts.add(count, now)
        self._timeline.add(storage.end - count, storage.end, storage.first, now)
        return Reply()

    def _sample(self, request: Request, now: float) -> Outcome:
        count, beta = integer("the batch size", request.args["count"]), number("beta", request.args["beta"])
        self.require_running()
        storage = self.storage
        if storage is None or not self.limiter.may_sample(storage.end, self.sampled):
            return Wait("sample")
        batch = Batch(self, storage, SAMPLE_INFO, count)
        slots, *chances = storage.sampler.draw(count, beta, storage.first, storage.end)
        reply = batch.gather(slots, chances, request.session, now)
        self.count_samples(count, now)
        return reply

    def _update(self, request: Request, now: float) -> Outcome:
        count, (value,) = integer("the field 'count'", request.args["count"]), declared(request, 1, trees=False)
        require_prioritized(self.name, self.settings)
        if request.values is None:
            return Pull()
        ids, priorities = split(value, [INT64, FLOAT64], count)
        highest = check_priorities(priorities)
        storage, numbers = self.storage, ids - self.first_id
        live = (numbers >= self.inserted - self.size) & (numbers < self.inserted)
        if not live.all():
            numbers, priorities = numbers[live], priorities[live]
            highest = float(priorities.max(initial=0))
        if len(numbers) and storage is not None and isinstance(sampler := storage.sampler, Prioritized):
            masses = sampler.masses(priorities, len(numbers))
            sampler.update(numbers, masses)
            self.context.change_log.reprioritized(self, numbers, masses)
            sampler.note(highest)
        self._updates.add(len(numbers), now)
        self._skipped_updates += count - len(numbers)
        return Reply()

    def explain(self, request: Request, now: float) -> str:
        if self.settings["shard"]:
            return shard.explain(self, now)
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
        storage = self.storage
        raw, stored = (0, 0) if storage is None else (self.size * storage.schema.item_bytes, storage.stored_bytes)
        limiter, first = self.limiter, self.inserted - self.size
        oldest_age, mean_age = self._timeline.ages(first, self.inserted, now)
        return {
            "size": self.size,
            "capacity": self._share["capacity"] if storage is None else storage.ring.slots,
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
            "priorities": storage.sampler.spread(first, self.inserted) if storage else None,
        }
