"""A bounded queue whose consumers hold the items that they are delivered, until they acknowledge or return them."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tensorbroker._errors import Invalid, LimitExceeded
from tensorbroker.core.budget import footprint
from tensorbroker.core.effects import EntryKey, Stored
from tensorbroker.core.resource import Outcome, Resource, Scope, Wait, ago, declared
from tensorbroker.protocol import Meter, Reply, Request, RequestEvent, Session, Settings, integer, list_of
from tensorbroker.wire import Value

Consumer = tuple[Session, int | None]


@dataclass(slots=True, eq=False)
class Item:
    id: int
    value: Value
    version: int | None
    deliveries: int = 0
    holder: Consumer | None = None
    grant: int = 0  # The request with this id last got the item.


class Queue(Resource):
    """The items that are not yet acknowledged. Each is either ready, or held by one consumer."""

    kind = "queue"

    def __init__(self, name: str, settings: Settings, namespace: Scope, now: float) -> None:
        super().__init__(name, settings, namespace, now)
        self.items: dict[int, Item] = {}
        self._ready: OrderedDict[int, Item] = OrderedDict()
        self._holding: Counter[Consumer] = Counter()
        self._next_id = self.origin
        self._payload = 0
        self._crammed = False  # The last put found no room while no item was held, so no larger batch can ever form.
        self._puts, self._acks = Meter(now), Meter(now)
        self._redeliveries = 0
        self._dropped = {"full": 0, "stale": 0, "max_deliveries": 0}
        if settings["max_lag"] is not None:
            namespace.followers.setdefault(settings["weights"], []).append(self._drop_stale)

    def close(self) -> None:
        if self.settings["max_lag"] is not None:
            self.namespace.followers[self.settings["weights"]].remove(self._drop_stale)

    def listing(self, start: int) -> Iterable[tuple[int, str, Value]]:
        return ((item.id, str(item.id), item.value) for item in self.items.values() if item.id >= start)

    def restore(self, entries: Mapping[EntryKey, Stored], now: float) -> None:
        """Every item is ready again, since no delivery outlives the broker."""
        for item_id, (version, (value,)) in sorted(entries.items()):
            self._append(Item(integer("id", item_id), value, None if version is None else int(version)))
        self._next_id = max(self._next_id, self.context.new_origin(now))

    def candidates(self) -> list[Request]:
        """The head of each wait queue, except that a consumer with no item in hand goes before one that prefetches."""
        chosen = self.wait_queues.heads()
        for index, head in enumerate(chosen):
            if head.verb == "get" and (count := head.args["count"]) <= len(self._ready):
                idle = (get for get in self.wait_queues.waiting_for(count) if _consumer(get) not in self._holding)
                chosen[index] = next(idle, head)
        return chosen

    def on_len(self, request: Request, now: float) -> Outcome:
        return Reply({"len": len(self.items)})

    def on_put(self, request: Request, now: float) -> Outcome:
        self.require_running()
        (value,) = declared(request, 1)
        limits = (
            ("max_bytes", self.settings["max_bytes"], _size(value)),
            ("max_memory", self.context.budget.limit, footprint(value)),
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
        ready, payload, memory = iter(self._ready.values()), 0, 0
        while lack := self._lack(value, request.reserved, len(victims), payload, memory):
            if (victim := next(ready, None)) is None:
                return False
            self._note_full(lack)
            victims.append(victim)
            payload, memory = payload + _size(victim.value), memory + footprint(victim.value)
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
            self._note_full(lack)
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
        room = memory + (budget.free - budget.limit // 20 if len(self.items) > items else budget.free)
        return "max_memory" if not reserved and footprint(value) > room else None

    def _note_full(self, lack: str) -> None:
        ours_alone = lack == "max_bytes" or self.account.bytes > self.context.budget.limit / 2
        if lack != "capacity" and ours_alone and self.items and not self._holding and not self._crammed:
            self._crammed = True
            self.notify()

    def _append(self, item: Item) -> None:
        self.items[item.id] = self._ready[item.id] = item
        self._next_id = item.id + 1
        self._payload += _size(item.value)
        self.account.charge(footprint(item.value))
        self.context.change_log.of(self).store(item.id, Stored(item.version, (item.value,)))

    def on_get(self, request: Request, now: float) -> Outcome:
        count, capacity = integer("the batch size", request.args["count"]), self.settings["capacity"]
        if capacity is not None and count > capacity:
            raise Invalid(f"a batch of {count:,} can never fill: {self} has capacity {capacity:,}")
        if not self._ready:
            self.require_running()
        if len(self._ready) < count and not self.namespace.finished:
            if self._cannot_fill(count):
                raise Invalid(
                    f"a batch of {count:,} can never fill: {self} runs out of bytes at {len(self.items):,} items; "
                    "raise max_bytes or max_memory"
                )
            return Wait(count)
        batch = [self._ready.popitem(last=False)[1] for _ in range(min(count, len(self._ready)))]
        consumer, self._crammed = _consumer(request), False
        self._holding[consumer] += len(batch)
        for item in batch:
            self._redeliveries += item.deliveries > 0
            item.deliveries += 1
            item.holder, item.grant = consumer, request.id
        return Reply({"items": [item.id for item in batch]}, [item.value for item in batch])

    def _cannot_fill(self, count: int) -> bool:
        if not (self._crammed and self._ready):
            return False
        if self.settings["on_full"] == "block":
            return bool(self.wait_queues.head("put") or self.wait_queues.head("put reserved"))
        most = self.settings["max_bytes"] or self.context.budget.limit
        return bool(count * min(_size(item.value) for item in self._ready.values()) > most)

    def on_settle(self, request: Request, now: float) -> Outcome:
        acked, failed, unused = (list_of(int, request.args, name) for name in ("ack", "fail", "unused"))
        for item in filter(None, map(self.items.get, acked)):  # The work is done, whoever holds the item by now.
            self._remove(item)
            self._acks.add(1, now)
        consumer = _consumer(request)
        if request.args.get("leave") and consumer in self._holding:  # An iterator has closed with prefetched items.
            unused = [item.id for item in self.items.values() if item.holder == consumer and item.id not in failed]
        returned = [self.items[item_id] for item_id in {*failed, *unused} & self.items.keys()]
        self._take_back([item for item in returned if item.holder == consumer], set(unused))
        return Reply()

    def forget(self, session: Session, now: float) -> None:
        """Only the first batch that an iterator held counts as a failed delivery. The rest were only prefetched."""
        for consumer in [consumer for consumer in self._holding if consumer[0] is session]:
            held = [item for item in self.items.values() if item.holder == consumer]
            in_hand = min(item.grant for item in held)
            self._take_back(held, {item.id for item in held if consumer[1] is not None and item.grant != in_hand})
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
                self._end_hold(item)
                self._ready[item.id] = item
                self._ready.move_to_end(item.id, last=False)

    def _drop_stale(self) -> None:
        for item in [item for item in self._ready.values() if self._is_stale(item.version)]:
            self._drop(item, "stale")
            self._crammed = False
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
        self._end_hold(item)
        del self.items[item.id]
        self._ready.pop(item.id, None)
        self._payload -= _size(item.value)
        self.account.charge(-footprint(item.value))
        self.context.change_log.of(self).drop([item.id])

    def _end_hold(self, item: Item) -> None:
        if item.holder is not None:
            self._holding[item.holder] -= 1
            if not self._holding[item.holder]:
                del self._holding[item.holder]
            item.holder = None

    def explain(self, request: Request, now: float) -> str:
        held = len(self.items) - len(self._ready)
        if request.verb == "get":
            return (
                f"{self} has {len(self._ready):,} of the {request.args['count']:,} items asked for, and {held:,} "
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
            "leased": len(self.items) - len(self._ready),
            "puts": self._puts.total,
            "put_rate": self._puts.rate(now),
            "acks": self._acks.total,
            "ack_rate": self._acks.rate(now),
            "redeliveries": self._redeliveries,
            "dropped": dict(self._dropped),
            "idle_consumers": len(waiting - self._holding.keys()),
        }


def _size(value: Value) -> int:
    """What counts against `max_bytes`: an item's arrays, or its layout where that holds the data, as of a list."""
    return max(value.size, len(value.layout))


def _consumer(request: Request) -> Consumer:
    return request.session, request.args.get("consumer")
