"""A bounded queue whose consumers hold the items that they are delivered, until they acknowledge or return them."""

import itertools
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tensorbroker._errors import Finished, Invalid, LimitExceeded
from tensorbroker.core.chores import STEP
from tensorbroker.core.effects import EntryKey, Stored
from tensorbroker.core.queue.items import Items
from tensorbroker.core.queue.room import MEMORY, PUT, RESERVED_PUT, Room
from tensorbroker.core.queue.runs import Consumer, Run, as_sent, offered
from tensorbroker.core.resource import Outcome, Resource, Scope, Wait, ago
from tensorbroker.core.wait_queues import Pauses
from tensorbroker.protocol import Meter, Reply, Request, RequestEvent, Session, Settings, integer, list_of, number
from tensorbroker.protocol.operations import LARGEST_BLOCK, MOST_BATCHES
from tensorbroker.wire import Header, Value


class _Put(NamedTuple):
    """What is left of one request."""

    runs: deque[Run]
    refusal: LimitExceeded | None  # Some items can never fit. The others are admitted before this is raised.


class Queue(Resource):
    """Its items, and the rules for which of them come in, go out and are dropped."""

    kind = "queue"

    def __init__(self, name: str, settings: Settings, namespace: Scope, now: float) -> None:
        super().__init__(name, settings, namespace, now)
        self.items = Items(self.namespace.blocks, by_version=settings["max_lag"] is not None)
        self._room = Room(self, self.items)
        self._next_id, self._grants = self.origin, itertools.count()
        self._purging = False  # Stale items are being dropped, over several turns.
        self._puts, self._acks = Meter(now), Meter(now)
        self.holds = Pauses()  # For so long have consumers held items before they settled any.
        self._redeliveries = 0
        self._dropped = {"full": 0, "stale": 0, "max_deliveries": 0}
        if settings["max_lag"] is not None:
            namespace.followers.setdefault(settings["weights"], []).append(self._drop_stale)

    def close(self) -> None:
        if self.settings["max_lag"] is not None:
            self.namespace.followers[self.settings["weights"]].remove(self._drop_stale)
        items, self.items = self.items, Items(self.namespace.blocks, by_version=False)
        items.dispose(self.context.chores)
        del self._room  # It refers to the queue, and the collector does not look at what has lived long.

    def listing(self, start: int) -> Iterable[tuple[int, str, Value]]:
        for run, index in self.items.starting_at(start):
            yield run.id + index, str(run.id + index), run.item(index, self.context.limits)

    def restore(self, entries: Mapping[EntryKey, Stored], now: float) -> None:
        """Every item is ready again, since no delivery outlives the broker."""
        for item_id, (version, (value,)) in sorted(entries.items()):
            self._next_id = integer("id", item_id)
            self._append(Run.of(value, None if version is None else int(version)), now)
        self._next_id = max(self._next_id, self.context.new_origin(now))

    def candidates(self) -> list[Request]:
        """The head of each wait queue, except that a consumer that waits, or holds no item, goes before others."""
        chosen, ready = self.wait_queues.heads(), self.items.ready_count
        for index, head in enumerate(chosen):
            if head.verb == "get" and head.args["count"] <= ready:
                rivals = self.wait_queues.waiting_for(_key(head.args))
                chosen[index] = next((get for get in rivals if not self.items.held_by(_consumer(get))), head)
        waiting = (get for get in chosen if get.verb == "get" and get.args.get("waiting"))
        served = [get for get in waiting if get.args["count"] <= ready or self._is_over]
        return list(map(_first_in_line, served[:1] or chosen))

    @property
    def _is_over(self) -> bool:
        return self.finished or self.namespace.finished

    def require_running(self) -> None:
        super().require_running()
        if self.finished:
            raise Finished(f"{self} is finished; to use it again, delete() it or call reset()")

    def prepaid(self, request: Request) -> int:
        """Runs come in as room comes free, so a message of them needs none for the whole, though it passes a chunk."""
        return request.size if request.args.get("runs") and request.size <= LARGEST_BLOCK else 0

    def on_finish(self, request: Request, now: float) -> Outcome:
        if not self.finished:
            self.finished = True
            self.context.change_log.defined(self)
        return Reply()

    def on_len(self, request: Request, now: float) -> Outcome:
        return Reply({"len": self.items.count})

    def on_put(self, request: Request, now: float) -> Outcome:
        """Admits items as far as there is room, and counts them in `request.applied`."""
        self.require_running()
        runs, refusal = request.plan or self._plan(request)
        while runs:
            run = runs[0]
            count, keep = run.count, False
            if refusal and self._room.refusal(run):
                pass
            elif self._is_stale(run.version):
                self._discard(count, "stale", now)
            elif room := self._make_room(request, run):
                count, keep = min(count, room), True
            elif self.settings["on_full"] == "block":
                return Wait(RESERVED_PUT if request.reserved else PUT)
            else:  # Consumers hold the rest, so these items are the oldest that can go.
                self._discard(count, "full", now)
            if keep and request.values is None:
                return RequestEvent.PULL
            admitted = runs.popleft() if count == run.count else run.cut(count)
            request.applied += count
            if keep:
                self._puts.add(count, now)
                self._append(admitted, now)
        if refusal:
            self.notify()  # The engine does so only for a request that does not raise.
            raise LimitExceeded(*refusal.args)
        return Reply()

    def _plan(self, request: Request) -> _Put:
        runs, skip = offered(request, self.context.limits), request.applied
        request.plan = plan = _Put(runs, next(filter(None, map(self._room.refusal, runs)), None))
        while skip and runs:  # The request was begun on an earlier connection.
            skip -= (runs.popleft() if runs[0].count <= skip else runs[0].cut(skip)).count
        return plan

    def _discard(self, count: int, reason: str, now: float) -> None:
        self._puts.add(count, now)
        self._dropped[reason] += count

    def _make_room(self, request: Request, run: Run) -> int:
        """How many of a run's items may come in now. Until they arrive, others are dropped only to free memory."""
        if self.settings["on_full"] == "drop_oldest":
            doomed, room = self._room.to_drop(run, request.reserved)
            while doomed and (request.values is not None or run.nbytes > self.budget.free):
                victim = self.items.first(doomed)
                doomed -= victim.count
                self._drop(victim, "full")
            return room
        if self.wait_queues:
            first = self.wait_queues.head(RESERVED_PUT) or (None if request.reserved else self.wait_queues.head(PUT))
            if first not in (None, request):
                return 0
        room, limit = self._room.measure(run, request.reserved)
        if not room:
            self._room.note_full(limit, run)
            if limit == MEMORY:
                self._room.tightest().starved[self] = None
        return room

    def _append(self, run: Run, now: float) -> None:
        run.id, run.since = self._next_id, now
        self._next_id, self._room.deadlocked = run.id + run.count, False
        self.account.charge(run.count * self._room.footprint(run))
        change_log = self.context.change_log
        if not change_log.keeps_values:
            self.items.add(run)
            return
        for item in [*(run.cut(1) for _ in range(run.count - 1)), run]:  # The journal holds each item by itself.
            if item.form is not None:
                item.detach()
            self.items.add(item)
            change_log.of(self).store(item.id, Stored(item.version, (item.item(0, self.context.limits),)))

    def on_get(self, request: Request, now: float) -> Outcome:
        args, items = request.args, self.items
        count, capacity = integer("the batch size", args["count"]), self.settings["capacity"]
        max_wait = None if args.get("max_wait") is None else number("max_wait", args["max_wait"])
        if args.get("ack"):
            self._acknowledge(list_of(int, args, "ack"), request.session, now)
            args["ack"] = None
            self.notify()
        if capacity is not None and count > capacity and max_wait is None:
            raise Invalid(f"a batch of {count:,} can never fill: {self} has capacity {capacity:,}")
        if self._purging:
            return Wait(_key(args))
        if not items.ready:
            self.require_running()
        if max_wait is not None and _first_in_line(request) is not request:
            return Wait(_key(args))
        if items.ready_count >= count or self._is_over:
            return self._grant(request, count, now)
        if max_wait is None:
            self._room.require_fillable(count)
            if self in self.context.jammed and not self.wait_queues.head(count):
                self.context.notified[self] = None  # A put that waits may have more room now.
        elif args.get("waiting") and items.ready:
            if (due := next(iter(items.ready)).since + max_wait) <= now:
                return self._grant(request, count, now)
            self.notify_at(due)
        return Wait(_key(args))

    def _grant(self, request: Request, count: int, now: float) -> Reply:
        """Grants one batch, or as many whole ones as the request would take."""
        args, items = request.args, self.items
        ids: list[int] = []
        most = min(integer("the field 'batches'", args.get("batches") or 1), MOST_BATCHES, items.ready_count // count)
        batches = [items.grant(count, _consumer(request)) for _ in range(max(most, 1))]
        items.held_since.setdefault(request.session, now)
        self._room.crammed = self._room.deadlocked = False
        self.context.jammed.pop(self, None)
        for batch, grant in zip(batches, self._grants, strict=False):
            for run in batch:
                self._redeliveries += run.count * (run.deliveries > 0)
                run.deliveries, run.grant = run.deliveries + 1, grant
                ids += range(run.id, run.id + run.count)
        result: Header = {"items": ids}
        runs = itertools.chain(*batches)
        if self.settings["max_lag"] is not None:  # The client checks the batch again as it hands it over.
            versions = (run.version for batch in batches for run in batch if run.version is not None)
            result["oldest"] = min(versions, default=None)
        if not args.get("runs"):
            return Reply(result, [run.item(index, self.context.limits) for run in runs for index in range(run.count)])
        values: list[Value] = []
        result["runs"], result["batches"] = [], []
        for batch in batches:
            sent, listed = as_sent(batch, mapped=request.session.local)
            values += sent
            result["runs"] += listed
            result["batches"].append(len(sent))
        return Reply(result, values)

    def _acknowledge(self, ids: list[int], session: Session, now: float) -> None:
        """The work is done, whoever holds the items by now."""
        if (since := self.items.held_since.get(session)) is not None:
            self.holds.note(now - since)
            self.items.held_since[session] = now
        for run in filter(None, map(self.items.runs.get, ids)):
            self._remove(run)
            self._acks.add(run.count, now)

    def on_settle(self, request: Request, now: float) -> Outcome:
        """A batch is settled whole, and runs are only ever cut. So the ids that begin runs stand for all the rest."""
        args = request.args
        acked, failed, unused = list_of(int, args, "ack"), list_of(int, args, "fail"), list_of(int, args, "unused")
        self._acknowledge(acked, request.session, now)
        if failed or unused or args.get("leave"):
            held = self.items.held_by(_consumer(request))
            unseen = held.keys() - set(failed) if args.get("leave") else set(unused)  # An iterator leaves them all.
            self._take_back([held[item_id] for item_id in {*failed, *unseen} if item_id in held], unseen)
        return Reply()

    def forget(self, session: Session, now: float) -> None:
        """Only the first batch that an iterator held counts as a failed delivery. The rest were only prefetched."""
        for iterator in list(self.items.held.get(session, ())):
            held = list(self.items.held_by((session, iterator)).values())
            in_hand = min(run.grant for run in held)
            self._take_back(held, {run.id for run in held if iterator is not None and run.grant != in_hand})
            self.notify()

    def _take_back(self, runs: list[Run], unused: set[int]) -> None:
        """Puts held items back at the front, in their order. A delivery that nobody looked at does not count."""
        for run in sorted(runs, key=lambda run: -run.id):
            run.deliveries -= run.id in unused
            if run.deliveries >= self.settings["max_deliveries"]:
                self._drop(run, "max_deliveries")
            elif self._is_stale(run.version):
                self._drop(run, "stale")
            else:
                self.items.put_back(run)

    def _drop_stale(self) -> None:
        if not self._purging:
            self.context.chores.start(self._purge())

    def _purge(self) -> Iterator[None]:
        self._purging = True
        while True:
            least = self.namespace.versions.get(self.settings["weights"], 0) - self.settings["max_lag"]
            stale = dict[int, Run]()
            for run in itertools.islice(self.items.older_than(least), STEP):
                self._drop(run, "stale")
                stale[run.id], self._room.crammed = run, False
            more = len(stale) == STEP
            self.context.chores.dispose(stale, lambda run: run.nbytes)
            if not more:
                break
            yield
        self._purging = False
        self.notify()

    def _is_stale(self, version: int | None) -> bool:
        if version is None or self.settings["max_lag"] is None:
            return False
        newest = self.namespace.versions.get(self.settings["weights"])
        return newest is not None and newest - version > self.settings["max_lag"]

    def _drop(self, run: Run, reason: str) -> None:
        self._remove(run)
        self._dropped[reason] += run.count

    def _remove(self, run: Run) -> None:
        self.items.remove(run)
        self.account.charge(-run.count * self._room.footprint(run))
        self.context.change_log.of(self).drop(range(run.id, run.id + run.count))

    def explain(self, request: Request, now: float) -> str:
        items = self.items
        held = items.count - items.ready_count
        if request.verb == "get":
            return (
                f"{self} has {items.ready_count:,} of the {request.args['count']:,} items asked for, and {held:,} "
                f"leased; {ago(self._puts.last, now, 'put')}"
            )
        room, lack = self._room.measure(request.plan.runs[0], request.reserved)
        lack = "max_bytes" if room else lack
        budget = self._room.tightest()
        lack, limit = (lack, self.settings[lack]) if self.settings.get(lack) else (budget.name, budget.limit)
        count = "1 item" if items.count == 1 else f"{items.count:,} items"
        return (
            f"{self} is full: it holds {count} ({held:,} leased) and {items.payload:,} bytes, and "
            f"{lack} is {limit:,}; {ago(self._acks.last, now, 'acknowledgement')}"
        )

    def stats(self, now: float) -> dict[str, Any]:
        waiting = {_consumer(request) for request in self.wait_queues.everyone() if request.verb == "get"}
        return {
            "size": self.items.count,
            "capacity": self.settings["capacity"],
            "payload_bytes": self.items.payload,
            "max_bytes": self.settings["max_bytes"],
            "leased": self.items.count - self.items.ready_count,
            "puts": self._puts.total,
            "put_rate": self._puts.rate(now),
            "acks": self._acks.total,
            "ack_rate": self._acks.rate(now),
            "redeliveries": self._redeliveries,
            "dropped": dict(self._dropped),
            "idle_consumers": sum(not self.items.held_by(consumer) for consumer in waiting),
            "finished": self.finished,
        }


def _key(get: Header) -> Hashable:
    """What a get waits for. The key of one that takes only a whole batch is its size."""
    return get["count"] if get.get("max_wait") is None else (get["count"], get["max_wait"], bool(get.get("waiting")))


def _first_in_line(request: Request) -> Request:
    """The earliest of an iterator's open gets. Those with a `max_wait` change keys, so no wait queue orders them."""
    consumer = request.args.get("consumer")
    if request.verb != "get" or consumer is None or request.args.get("max_wait") is None:
        return request
    gets = (each for each in request.session.open.values() if (each.verb, each.kind) == ("get", "queue"))
    return next(get for get in gets if get.name == request.name and get.args.get("consumer") == consumer)


def _consumer(request: Request) -> Consumer:
    return request.session, request.args.get("consumer")
