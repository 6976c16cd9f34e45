"""A bounded queue whose consumers hold the items that they are delivered, until they acknowledge or return them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tensorbroker._errors import Invalid, LimitExceeded
from tensorbroker.core.budget import UPLOAD
from tensorbroker.core.chores import STEP
from tensorbroker.core.effects import EntryKey, Stored
from tensorbroker.core.queue.items import Consumer, Item, Items
from tensorbroker.core.resource import Outcome, Resource, Scope, Wait, ago, declared
from tensorbroker.protocol import Meter, Reply, Request, RequestEvent, Session, Settings, integer, list_of
from tensorbroker.wire import Value


class Queue(Resource):
    """Its items, and the rules for which of them come in, go out and are dropped."""

    kind = "queue"

    def __init__(self, name: str, settings: Settings, namespace: Scope, now: float) -> None:
        super().__init__(name, settings, namespace, now)
        self.items = Items(by_version=settings["max_lag"] is not None)
        self._next_id = self.origin
        self._payload = 0
        self._crammed = False  # The last put found no room while no item was held, so no larger batch can ever form.
        self._wanted = 0  # The last put that lacked memory needed so many bytes.
        self._deadlocked = False  # Queues whose batches cannot fill hold the memory that each of them needs.
        self._purging = False  # Stale items are being dropped, over several turns.
        self._puts, self._acks = Meter(now), Meter(now)
        self._redeliveries = 0
        self._dropped = {"full": 0, "stale": 0, "max_deliveries": 0}
        if settings["max_lag"] is not None:
            namespace.followers.setdefault(settings["weights"], []).append(self._drop_stale)

    def close(self) -> None:
        if self.settings["max_lag"] is not None:
            self.namespace.followers[self.settings["weights"]].remove(self._drop_stale)
        items, self.items = self.items, Items(by_version=False)
        items.dispose(self.context.chores)

    def listing(self, start: int) -> Iterable[tuple[int, str, Value]]:
        return ((each, str(each), self.items[each].value) for each in itertools.dropwhile(start.__gt__, self.items))

    def restore(self, entries: Mapping[EntryKey, Stored], now: float) -> None:
        """Every item is ready again, since no delivery outlives the broker."""
        for item_id, (version, (value,)) in sorted(entries.items()):
            self._append(Item(integer("id", item_id), value, None if version is None else int(version)))
        self._next_id = max(self._next_id, self.context.new_origin(now))

    def candidates(self) -> list[Request]:
        """The head of each wait queue, except that a consumer with no item in hand goes before one that prefetches."""
        chosen = self.wait_queues.heads()
        for index, head in enumerate(chosen):
            if head.verb == "get" and (count := head.args["count"]) <= len(self.items.ready):
                idle = (get for get in self.wait_queues.waiting_for(count) if not self.items.held_by(_consumer(get)))
                chosen[index] = next(idle, head)
        return chosen

    def on_len(self, request: Request, now: float) -> Outcome:
        return Reply({"len": len(self.items)})

    def on_put(self, request: Request, now: float) -> Outcome:
        self.require_running()
        (value,) = declared(request, 1)
        limits = (
            ("max_bytes", self.settings["max_bytes"], _size(value)),
            ("max_memory", self.context.budget.limit, self._footprint(value)),
        )
        for limit, allowed, size in limits:
            if allowed is not None and size > allowed:
                raise LimitExceeded(f"an item of {_size(value):,} bytes can never fit {self}: {limit} is {allowed:,}")
        version = request.args.get("version")
        if self._is_stale(version):
            return self._discard("stale", now)
        if self.settings["on_full"] == "block":
            if wait := self._wait_for_room(request, value):
                return wait
        elif not self._make_room(request, value):  # Consumers hold the rest, so this item is the oldest that can go.
            return self._discard("full", now)
        if request.values is None:
            return RequestEvent.PULL
        self._puts.add(1, now)
        self._append(Item(self._next_id, value, version))
        return Reply()

    def _discard(self, reason: str, now: float) -> Reply:
        self._puts.add(1, now)
        self._dropped[reason] += 1
        return Reply()

    def _make_room(self, request: Request, value: Value) -> bool:
        """Drops the oldest items, if that makes room. Until the value arrives, it drops only to free memory for it."""
        victims: list[Item] = []
        ready, payload, memory = iter(self.items.ready.values()), 0, 0
        while lack := self._lack(value, request.reserved, len(victims), payload, memory):
            if (victim := next(ready, None)) is None:
                return False
            self._note_full(lack, value)
            victims.append(victim)
            payload, memory = payload + _size(victim.value), memory + self._footprint(victim.value)
        for victim in victims:
            if request.values is not None or value.size > self.context.budget.free:
                self._drop(victim, "full")
        return True

    def _wait_for_room(self, request: Request, value: Value) -> Wait | None:
        # Puts that hold reserved memory wait apart, or they could wait behind a put that needs that memory.
        key = "put reserved" if request.reserved else "put"
        first = self.wait_queues.head("put reserved") or self.wait_queues.head(key)
        if first not in (None, request):
            return Wait(key)
        if lack := self._lack(value, request.reserved):
            self._note_full(lack, value)
            if lack == "max_memory":
                self.context.starved[self] = None
            return Wait(key)
        return None

    def _lack(self, value: Value, reserved: int, items: int = 0, payload: int = 0, memory: int = 0) -> str | None:
        """The limit, if any, that would leave no room for a value even after so many items and bytes were dropped."""
        budget, capacity, max_bytes = self.context.budget, self.settings["capacity"], self.settings["max_bytes"]
        if capacity is not None and len(self.items) - items >= capacity:
            return "capacity"
        if max_bytes is not None and self._payload - payload + _size(value) > max_bytes:
            return "max_bytes"
        # A batch that its consumer waits for may use the room for weights, which can pass the limit if they must.
        spare = budget.spare(20, for_weights=not (budget.set_aside and not self.items.held and self._least_batch()))
        room = memory + (spare if len(self.items) > items else budget.free)
        return "max_memory" if not reserved and self._footprint(value) > room else None

    def _footprint(self, value: Value) -> int:
        return self.context.budget.footprint(value) + self.items.index_bytes

    def _note_full(self, lack: str, value: Value) -> None:
        if lack == "max_memory" and self.items:
            self._wanted = self._footprint(value)
            if self not in self.context.jammed:
                self.context.jammed[self] = None
                self.notify()
        ours_alone = lack == "max_bytes" or self.account.bytes > self.context.budget.limit / 2
        if lack != "capacity" and ours_alone and self.items and not self.items.held and not self._crammed:
            self._crammed = True
            self.notify()

    def _append(self, item: Item) -> None:
        self.items.add(item)
        self._next_id, self._deadlocked = item.id + 1, False
        self._payload += _size(item.value)
        self.account.charge(self._footprint(item.value))
        self.context.change_log.of(self).store(item.id, Stored(item.version, (item.value,)))

    def on_get(self, request: Request, now: float) -> Outcome:
        count, capacity = integer("the batch size", request.args["count"]), self.settings["capacity"]
        if capacity is not None and count > capacity:
            raise Invalid(f"a batch of {count:,} can never fill: {self} has capacity {capacity:,}")
        if self._purging:
            return Wait(count)
        if not self.items.ready:
            self.require_running()
        if len(self.items.ready) < count and not self.namespace.finished:
            if self._cannot_fill(count):
                raise Invalid(
                    f"a batch of {count:,} can never fill: {self} runs out of bytes at {len(self.items):,} items; "
                    "raise max_bytes or max_memory"
                )
            if self._is_deadlocked(count):
                raise Invalid(
                    f"a batch of {count:,} can never fill: {self} holds {len(self.items):,} items, and the rest of "
                    "max_memory is held by tables, weights or other queues whose batches cannot fill; raise max_memory"
                )
            if self in self.context.jammed and not self.wait_queues.head(count):
                self.context.notified[self] = None  # A put that waits may have more room now.
            return Wait(count)
        batch, self._crammed, self._deadlocked = self.items.grant(count, _consumer(request)), False, False
        self.context.jammed.pop(self, None)
        for item in batch:
            self._redeliveries += item.deliveries > 0
            item.deliveries, item.grant = item.deliveries + 1, request.id
        result: dict[str, Any] = {"items": [item.id for item in batch]}
        if self.settings["max_lag"] is not None:  # The client checks the batch again as it hands it over.
            result["oldest"] = min((item.version for item in batch if item.version is not None), default=None)
        return Reply(result, [item.value for item in batch])

    def _is_deadlocked(self, count: int) -> bool:
        """Whether this queue's batch needs more memory than could come free, and so does that of every other queue."""
        jammed, budget = self.context.jammed, self.context.budget
        if self in jammed and not self._deadlocked and self._is_jammed():
            others = (each for each in jammed if isinstance(each, Queue) and each is not self and each._is_jammed())
            stuck = {each: least for each in others if (least := each._least_batch())} | {self: count}
            # A lone queue also waits for stores, since it is held up by nobody who is waiting in turn.
            passing = budget.held["queue"] + budget.held[UPLOAD] + budget.held["store"] * (len(stuck) == 1)
            room = budget.spare(20, for_weights=False) + passing - sum(each.account.bytes for each in stuck)
            if all((stuck[each] - len(each.items)) * each._wanted > room for each in stuck):
                for each in stuck:
                    each._deadlocked = True
                    each.notify()
        return self._deadlocked and self._is_jammed()

    def _is_jammed(self) -> bool:
        return not self.items.held and (self.settings["on_full"] != "block" or self._has_waiting_put())

    def _has_waiting_put(self) -> bool:
        return bool(self.wait_queues.head("put") or self.wait_queues.head("put reserved"))

    def _least_batch(self) -> int:
        """The size of the smallest batch that a consumer waits for, or 0."""
        return min((head.args["count"] for head in self.wait_queues.heads() if head.verb == "get"), default=0)

    def _cannot_fill(self, count: int) -> bool:
        if not (self._crammed and self.items.ready):
            return False
        if self.settings["on_full"] == "block":
            return self._has_waiting_put()
        most = self.settings["max_bytes"] or self.context.budget.limit
        return bool(count * min(_size(item.value) for item in self.items.ready.values()) > most)

    def on_settle(self, request: Request, now: float) -> Outcome:
        acked, failed, unused = (list_of(int, request.args, name) for name in ("ack", "fail", "unused"))
        for item in filter(None, map(self.items.get, acked)):  # The work is done, whoever holds the item by now.
            self._remove(item)
            self._acks.add(1, now)
        held = self.items.held_by(_consumer(request))
        unseen = held.keys() - set(failed) if request.args.get("leave") else set(unused)  # An iterator leaves them all.
        self._take_back([held[item_id] for item_id in {*failed, *unseen} if item_id in held], unseen)
        return Reply()

    def forget(self, session: Session, now: float) -> None:
        """Only the first batch that an iterator held counts as a failed delivery. The rest were only prefetched."""
        for iterator in list(self.items.held.get(session, ())):
            held = list(self.items.held_by((session, iterator)).values())
            in_hand = min(item.grant for item in held)
            self._take_back(held, {item.id for item in held if iterator is not None and item.grant != in_hand})
            self.notify()

    def _take_back(self, items: list[Item], unused: set[int]) -> None:
        """Puts held items back at the front, in their order. A delivery that nobody looked at does not count."""
        for item in sorted(items, key=lambda item: -item.id):
            item.deliveries -= item.id in unused
            if item.deliveries >= self.settings["max_deliveries"]:
                self._drop(item, "max_deliveries")
            elif self._is_stale(item.version):
                self._drop(item, "stale")
            else:
                self.items.put_back(item)

    def _drop_stale(self) -> None:
        if not self._purging:
            self.context.chores.start(self._purge())

    def _purge(self) -> Iterator[None]:
        self._purging = True
        while True:
            least = self.namespace.versions.get(self.settings["weights"], 0) - self.settings["max_lag"]
            stale = dict[int, Item]()
            for item in itertools.islice(self.items.older_than(least), STEP):
                self._drop(item, "stale")
                stale[item.id], self._crammed = item, False
            more = len(stale) == STEP
            self.context.chores.dispose(stale, lambda item: item.value.size)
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

    def _drop(self, item: Item, reason: str) -> None:
        self._remove(item)
        self._dropped[reason] += 1

    def _remove(self, item: Item) -> None:
        self.items.remove(item)
        self._payload -= _size(item.value)
        self.account.charge(-self._footprint(item.value))
        self.context.change_log.of(self).drop([item.id])

    def explain(self, request: Request, now: float) -> str:
        held = len(self.items) - len(self.items.ready)
        if request.verb == "get":
            return (
                f"{self} has {len(self.items.ready):,} of the {request.args['count']:,} items asked for, and {held:,} "
                f"leased; {ago(self._puts.last, now, 'put')}"
            )
        lack = self._lack(declared(request, 1)[0], request.reserved) or "max_bytes"
        limit = self.settings.get(lack) or self.context.budget.limit
        items = "1 item" if len(self.items) == 1 else f"{len(self.items):,} items"
        return (
            f"{self} is full: it holds {items} ({held:,} leased) and {self._payload:,} bytes, and "
            f"{lack} is {limit:,}; {ago(self._acks.last, now, 'acknowledgement')}"
        )

    def stats(self, now: float) -> dict[str, Any]:
        waiting = {_consumer(request) for request in self.wait_queues.everyone() if request.verb == "get"}
        return {
            "size": len(self.items),
            "capacity": self.settings["capacity"],
            "payload_bytes": self._payload,
            "max_bytes": self.settings["max_bytes"],
            "leased": len(self.items) - len(self.items.ready),
            "puts": self._puts.total,
            "put_rate": self._puts.rate(now),
            "acks": self._acks.total,
            "ack_rate": self._acks.rate(now),
            "redeliveries": self._redeliveries,
            "dropped": dict(self._dropped),
            "idle_consumers": sum(not self.items.held_by(consumer) for consumer in waiting),
        }


def _size(value: Value) -> int:
    """What counts against `max_bytes`: an item's arrays, or its layout where that holds the data, as of a list."""
    return max(value.size, len(value.layout))


def _consumer(request: Request) -> Consumer:
    return request.session, request.args.get("consumer")
