"""A replay table. It holds items `first` to `end`, numbered as they came; an id is the number plus the origin."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbroker._errors import Invalid, LimitExceeded
from tensorbroker.core.replay.limiter import Limiter
from tensorbroker.core.replay.ring import Ring
from tensorbroker.core.replay.samplers import Prioritized, Uniform
from tensorbroker.core.resource import Outcome, Pull, Resource, Wait, ago, declared
from tensorbroker.protocol.meter import Meter
from tensorbroker.protocol.session import Reply, Request
from tensorbroker.protocol.settings import Settings, check_priorities, integer, number
from tensorbroker.wire.schema import FLOAT64, INT64, SAMPLE_INFO, Schema, measure, schema_of, split

if TYPE_CHECKING:
    from tensorbroker.core.namespace import Namespace


class Table(Resource):
    kind = "replay"

    def __init__(self, name: str, settings: Settings, home: "Namespace", now: float) -> None:
        super().__init__(name, settings, home, now)
        self.first = self.end = 0
        self.limiter = Limiter(settings["min_size"], settings["samples_per_insert"], settings["slack"])
        self.schema: Schema | None = None  # the ring and the sampler come with it
        self.ring: Ring
        self.sampler: Uniform
        self._inserts, self._samples, self._updates = Meter(now), Meter(now), Meter(now)
        self._skipped_updates = 0
        if like := settings.pop("like"):
            self._require_schema(like)

    def __len__(self) -> int:
        return self.end - self.first

    def __bool__(self) -> bool:
        return True

    def accept(self, passed: Settings) -> None:
        if "like" in passed:
            super().accept({setting: value for setting, value in passed.items() if setting != "like"})
            self._require_schema(passed["like"])
        else:
            super().accept(passed)

    def handle(self, request: Request, now: float) -> Outcome:
        match request.verb:
            case "insert":
                return self._insert(request, now)
            case "sample":
                return self._sample(request, now)
            case "update":
                return self._update(request, now)
            case "len":
                return Reply({"len": len(self)})
        if offered := request.args.get("schema"):
            self._require_schema(offered)
        return Reply({"settings": self.settings, "schema": self.schema and self.schema.data})

    def _require_schema(self, data: bytes) -> Schema:
        """The first schema fixes the table's fields and allocates it. Later ones must agree."""
        if self.schema is None:
            schema = schema_of(data, self.commons.limits)
            self._allocate(schema)
            self.schema = schema
        elif data != self.schema.data:
            self.schema.require(schema_of(data, self.commons.limits))
        return self.schema

    def _allocate(self, schema: Schema) -> None:
        capacity, max_bytes, alpha = (self.settings[name] for name in ("capacity", "max_bytes", "alpha"))
        slots = min(
            limit for limit in (capacity, max_bytes and max_bytes // max(schema.item_bytes, 1)) if limit is not None
        )
        if slots < self.limiter.min_size:
            raise Invalid(
                f"max_bytes {max_bytes:,} holds {slots:,} items of {schema.item_bytes:,} bytes, fewer than min_size "
                f"{self.limiter.min_size:,}, so sampling would wait for ever"
            )
        slot_bytes = schema.item_bytes + (Prioritized if alpha else Uniform).BYTES_PER_SLOT
        what = f"{self}, with {slots:,} items of {slot_bytes:,} bytes,"
        self.commons.budget.require(slots * slot_bytes, what)
        rng = np.random.default_rng()
        try:
            self.ring = Ring(schema.columns, slots)
            self.sampler = Prioritized(slots, rng, alpha) if alpha else Uniform(slots, rng)
        except (MemoryError, ValueError):
            raise LimitExceeded(f"{what} needs {slots * slot_bytes:,} bytes, which the system refused") from None
        self.charge(slots * slot_bytes)

    def _insert(self, request: Request, now: float) -> Outcome:
        self.require_running()
        count, (value,) = integer("the field 'count'", request.args["count"]), declared(request, 1, trees=False)
        prioritized = request.args.get("prioritized")
        if prioritized:
            self._require_prioritized()
        self.commons.limits.check("value_bytes", 8 * count, "bytes in one insert")
        schema = self._require_schema(request.args["schema"])
        if not self.limiter.may_insert(self.end, self._samples.total):
            return Wait("insert")
        if request.values is None:
            return Pull()
        columns = split(value, [*schema.columns, FLOAT64] if prioritized else schema.columns, count)
        priorities = columns.pop() if prioritized else None
        highest = 0.0 if priorities is None else check_priorities(priorities)

        start, stop = self.end, self.end + count
        if (first := stop - self.ring.slots) > self.first:
            self.sampler.evict(self.first, first, stop)
            self.first = first
        self.ring.write(start, columns)
        self.sampler.add(start, stop, priorities, highest)
        self.end = stop
        self._inserts.add(count, now)
        return Reply()

    def _sample(self, request: Request, now: float) -> Outcome:
        count, beta = integer("the batch size", request.args["count"]), number("beta", request.args["beta"])
        self.require_running()
        if self.schema is None or not self.limiter.may_sample(self.end, self._samples.total):
            return Wait("sample")
        columns = [*SAMPLE_INFO, *self.schema.columns]
        size = measure(columns, count)
        self.commons.limits.check("sample_bytes", size, f"bytes in a batch of {count:,}")
        value = self.commons.allocate(request.session, size, now)
        ids, weights, probabilities, *fields = split(value, columns, count)
        slots, weights[:], probabilities[:] = self.sampler.draw(count, beta, self.first, self.end)
        ids[:] = (slots - self.first) % self.ring.slots + (self.first + self.origin)
        self.ring.gather(slots, fields)
        self._samples.add(count, now)
        return Reply({"schema": self.schema.data}, [value])

    def _update(self, request: Request, now: float) -> Outcome:
        count, (value,) = integer("the field 'count'", request.args["count"]), declared(request, 1, trees=False)
        self._require_prioritized()
        if request.values is None:
            return Pull()
        ids, priorities = split(value, [INT64, FLOAT64], count)
        highest = check_priorities(priorities)
        numbers = ids - self.origin
        live = (numbers >= self.first) & (numbers < self.end)
        if not live.all():
            numbers, priorities = numbers[live], priorities[live]
            highest = float(priorities.max(initial=0))
        if len(numbers) and isinstance(self.sampler, Prioritized):
            self.sampler.update(numbers, priorities, highest)
        self._updates.add(len(numbers), now)
        self._skipped_updates += count - len(numbers)
        return Reply()

    def _require_prioritized(self) -> None:
        if not self.settings["alpha"]:
            raise Invalid(f"{self} samples uniformly (alpha=0) and takes no priorities; create it with alpha=0.6, say")

    def explain(self, request: Request, now: float) -> str:
        limiter, last_insert = self.limiter, ago(self._inserts.last, now, "insert")
        if self.end < limiter.min_size:
            return f"{self} holds {len(self):,} of min_size {limiter.min_size:,}; {last_insert}"
        balance = limiter.balance(self.end, self._samples.total)
        side, last = ("behind", ago(self._samples.last, now, "sample")) if balance > 0 else ("ahead of", last_insert)
        return (
            f"the rate limiter holds {self}: its learners are {abs(balance):,.0f} samples {side} "
            f"samples_per_insert {limiter.samples_per_insert:g}, with slack {limiter.slack:,.0f}; {last}"
        )

    def stats(self, now: float) -> dict[str, Any]:
        return {
            "size": len(self),
            "capacity": self.ring.slots if self.schema else self.settings["capacity"],
            "max_bytes": self.settings["max_bytes"],
            "fields": self.schema.describe() if self.schema else {},
            "inserts": self._inserts.total,
            "insert_rate": self._inserts.rate(now),
            "samples": self._samples.total,
            "sample_rate": self._samples.rate(now),
            "updates": self._updates.total,
            "skipped_updates": self._skipped_updates,
            "evictions": self.first,
        }
