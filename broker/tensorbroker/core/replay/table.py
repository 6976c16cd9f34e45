"""A replay table: its requests, checked and held to the rate limiter."""

from typing import Any

from tensorbroker._errors import Invalid, quote
from tensorbroker.core.replay import pages, reports
from tensorbroker.core.replay.batch import Batch
from tensorbroker.core.replay.contents import Contents, Skips
from tensorbroker.core.replay.storage import Rows, Storage
from tensorbroker.core.resource import Outcome, Wait, declared
from tensorbroker.images import codec
from tensorbroker.images.store import UnknownImage
from tensorbroker.protocol import Reply, Request, RequestEvent, integer, list_of, number
from tensorbroker.protocol.settings import check_priorities, check_step_priorities, require_prioritized
from tensorbroker.protocol.steps import require_steps
from tensorbroker.wire import CHUNK, FLOAT64, INT64, Array, Header, Value, schema_of
from tensorbroker.wire.schema import SAMPLE_INFO, split

WRONG_VERB = "a shard is sampled with replay.draw, and any other table with replay.sample"

_LONGEST_NAMES = 1 << 16


class Table(Contents):
    """It serves the requests, and has no state beyond its contents."""

    def handle(self, request: Request, now: float) -> Outcome:
        if request.verb == "insert":
            return self.on_insert(request, now)
        if self._staging.count:
            self.catch_up()
        return super().handle(request, now)

    def on_open(self, request: Request, now: float) -> Outcome:
        if offered := request.args.get("schema"):
            self.require_schema(offered)
        if (names := request.args.get("tuple_names")) and self.schema and not self.tuple_names:
            if type(names) is not bytes or len(names) > _LONGEST_NAMES:
                raise Invalid(f"the field 'tuple_names' must be up to {_LONGEST_NAMES:,} bytes, not {quote(names)}")
            self.tuple_names = names
            self.context.change_log.defined(self)
        return Reply({"settings": self.settings, **self.structure})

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
        is_paced = not args.get("unpaced") and self.limiter.may_insert(start, self.sampled)
        # Steps that pass only for lack of windows earn no samples, which the first window would have to serve alone.
        if not (is_paced or args.get("unpaced") or self._lacks_windows()):
            return Wait("insert")
        if request.values is None:
            return RequestEvent.PULL
        may_stage = self._may_stage(storage, args, count)
        if may_stage and self._staging.add(value, count, bool(prioritized), request.session):
            self.context.fall_behind(self)
            if self._staging.is_full:
                self.catch_up()
        elif event := self._write(request, value, storage, count):
            return event
        if not is_paced:
            self.limiter.excuse(start, start + count)
        self.inserts.add(count, now)
        self.timeline.add(start, start + count, start + count - self.size, now)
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
        form, args, prioritized = storage.codec, request.args, bool(request.args.get("prioritized"))
        columns, groups = form.split(value, storage.columns + [FLOAT64] * prioritized, count, args.get("sections"))
        priorities = columns.pop() if prioritized else None
        check = check_step_priorities if self.length else check_priorities
        highest = 0.0 if priorities is None else check(priorities)
        for images, group in zip(groups, form.groups, strict=True):
            codec.check(images, group, form.compress, columns)
        masses = self.selector.masses_for(priorities, count)
        floor, heaviest = args.get("floor") or 0, _heaviest(args, count)
        try:
            starts = self.append(Rows(columns, groups), masses, highest, request.session, floor, heaviest=heaviest)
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
            assert masses is not None and self.storage is not None
            for watcher in self.storage.watchers:
                watcher.before_update(numbers)
            self.selector.update(numbers, masses, highest)
            self.context.change_log.of(self).reprioritize(numbers, masses)
        self._count_updates(request, ids, len(numbers), now)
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
        self._count_updates(request, ids, found, now)
        return Reply()

    def _count_updates(self, request: Request, ids: Array, found: int, now: float) -> None:
        self.updates.add(found, now)
        self.skipped_updates += len(ids) - found
        if found:
            self.skips = None
            return
        calls, items, first = self.skips[:3] if self.skips else (0, 0, now)
        evicted = bool(((ids >= self.first_id) & (ids < self.first_id + self.inserted)).any())
        self.skips = Skips(calls + 1, items + len(ids), first, now, request.session, evicted)

    def _find(self, ids: Array) -> tuple[Array, Array]:
        """The numbers that some ids stand for, and which of those items are here."""
        numbers = self.leaps.undo(ids - self.first_id) if self.leaps else ids - self.first_id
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
            reply = pages.page(self.storage, self.selector, self.first_id, self.leaps, start, stop, size)
        reply.result |= {**self.structure, "settings": self.settings}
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
            "windows": reports.windows(self),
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
        return reports.explain(self, now)

    def stats(self, now: float) -> dict[str, Any]:
        self.catch_up()
        return reports.stats(self, now)


def _heaviest(args: Header, count: int) -> slice | None:
    if not (bounds := list_of(int, args, "heaviest")):
        return None
    if len(bounds) != 2 or not 0 <= bounds[0] < bounds[1] <= count:
        raise Invalid(f"the field 'heaviest' must be a start and a stop among {count:,} items, not {quote(bounds)}")
    return slice(*bounds)
