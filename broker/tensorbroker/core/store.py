"""Values by key. Each write gets a new revision, on which clients build their atomic operations."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from tensorbroker._errors import Invalid, quote
from tensorbroker.core.chained_dict import ChainedDict
from tensorbroker.core.chores import STEP
from tensorbroker.core.effects import EntryKey, Stored
from tensorbroker.core.resource import Outcome, Resource, Scope, Steps, Wait, declared
from tensorbroker.core.watcher import Watched
from tensorbroker.protocol import ABSENT, Meter, Reply, Request, RequestEvent, Settings, list_of, listing
from tensorbroker.wire import CHUNK, SMALL, Header, Value
from tensorbroker.wire.codec import Flat, decode
from tensorbroker.wire.layout import parse

_LONGEST_NUMBER = 64  # A number that the broker adds itself has at most so many bytes of layout.
_new = tuple.__new__  # This makes a named tuple three times as fast as calling its class.


class Entry(NamedTuple):
    value: Value
    revision: int
    live: bool = False  # The value is a shared buffer, which clients change in place.


class Store(Resource, Watched):
    """The entries by key, and the last revision that was given out."""

    kind = "store"

    def __init__(self, name: str, settings: Settings, namespace: Scope, now: float) -> None:
        super().__init__(name, settings, namespace, now)
        self.entries = ChainedDict[str, Entry]()
        self.revision = self.origin
        self._salt = hash((namespace.name, name))  # This keeps the same keys of other stores on other counters.
        self._awaited: list[str] = []  # These keys were just set, and parked requests wait for them.
        self._reads, self._writes = Meter(now), Meter(now)

    def listing(self, start: int) -> Iterable[tuple[int, str, Value]]:
        keys = enumerate(islice(self.entries, start, None), start)
        return ((index, key, self.entries[key].value) for index, key in keys)

    def restore(self, entries: Mapping[EntryKey, Stored], now: float) -> None:
        self.revision = self.context.new_origin(now)
        values = {str(key): value for key, (_, (value,)) in entries.items()}
        self._put(values, sum(map(self._footprint, values, values.values())), now)
        self._writes = Meter(now)

    def close(self) -> None:
        entries, self.entries = self.entries, ChainedDict()
        if entries:
            self.context.counters.bump_all()
        for part in entries.parts:
            if not entries.is_shared(part):
                self.context.chores.dispose(part, lambda entry: entry.value.size)

    def candidates(self) -> list[Request]:
        keys, self._awaited = self._awaited, []
        return [request for key in keys for request in self.wait_queues.waiting_for(key)]

    def on_keys(self, request: Request, now: float) -> Outcome:
        key = request.args.get("key")
        if key is None:
            return Reply({"keys": list(self.entries)})
        return Reply(self._marked({"keys": [key] * (key in self.entries)}, request, [key]))

    def _marked(self, result: Header, request: Request, keys: list[str]) -> Header:
        """Adds what a client on this host needs in order to cache what it has read."""
        if request.session.local and request.args.get("cache"):
            result["marks"] = self.context.counters.marks(self._salt, keys)
        return result

    def on_list(self, request: Request, now: float) -> Steps:
        """The keys, and perhaps their entries, as of the first step."""
        whole, values = bool(request.args.get("entries")), list[Value]()
        self._reads.add(len(self.entries) * whole, now)
        with self.entries.snapshot() as items:
            while some := _one_step(items, whole):
                if values:
                    yield None
                values += listing.block(list(some), list(some.values()) if whole else [])
        return Reply({}, values)

    def on_len(self, request: Request, now: float) -> Outcome:
        return Reply({"len": len(self.entries)})

    def on_get(self, request: Request, now: float) -> Outcome:
        keys = list_of(str, request.args, "keys")
        try:
            entries = list(map(self.entries.__getitem__, keys))
        except KeyError as missing:
            if not request.args.get("wait"):
                return Reply(self._marked({"missing": missing.args[0]}, request, [missing.args[0]]))
            self.require_running()
            return Wait(missing.args[0])
        self._reads.add(len(entries), now)
        values, revisions, live = zip(*entries, strict=True) if entries else ((), (), ())
        return Reply(self._marked({"revisions": revisions, "live": live}, request, keys), values)

    def on_set(self, request: Request, now: float) -> Outcome:
        self.require_running()
        keys = list_of(str, request.args, "keys")
        values = dict(zip(keys, declared(request, len(keys)), strict=True))
        revision = request.args.get("revision")
        if revision is not None and not all(self._is_at(key, revision) for key in keys):
            return Reply({"applied": False})
        growth = self._require_room(values, request.reserved)
        if request.values is None:
            return RequestEvent.PULL
        self._put(values, growth, now)
        return Reply({"applied": True})

    def on_add(self, request: Request, now: float) -> Outcome:
        self.require_running()
        key, amount = request.args["key"], request.args["amount"]
        limits, entry = self.context.limits, self.entries.get(key)
        if entry and (len(entry.value.layout) > _LONGEST_NUMBER or parse(entry.value.layout, limits).leaves):
            return Reply()  # The client adds arrays and huge integers itself, off the loop.
        current = decode(entry.value, limits) if entry else 0
        if type(current) not in (int, float):
            raise Invalid(f"key {quote(key)} of {self} holds {quote(current)}, which is not a number")
        total = Flat(current + amount, limits).snapshot()
        self._put({key: total}, self._require_room({key: total}), now)
        return Reply({"sum": total.layout})

    def on_remove(self, request: Request, now: float) -> Outcome:
        self.require_running()
        key, revision = request.args.get("key"), request.args.get("revision")
        if not (self.entries if key is None else key in self.entries and self._is_at(key, revision)):
            return Reply({"applied": False})
        if key is None:
            self._clear(now)
        else:
            for watcher in self.watchers:
                watcher.before_replace([key])
            self.account.charge(-self._footprint(key, self.entries.pop(key).value))
            self._writes.add(1, now)
            self.context.counters.bump(self._salt, [key])
            self.context.change_log.of(self).drop([key])
        return Reply({"applied": True})

    def _clear(self, now: float) -> None:
        """The store begins anew, which takes no longer for a million keys than for one."""
        self._writes.add(len(self.entries), now)
        self.account.charge(-self.account.bytes)
        self.context.change_log.removed(self)
        self.origin = self.context.new_origin(now)
        self.close()

    def on_share(self, request: Request, now: float) -> Outcome:
        self.require_running()
        key, (value,) = request.args["key"], declared(request, 1)
        if value.segment is None:
            raise Invalid(f"key {quote(key)} of {self} cannot be shared: its buffer is not in the broker's memory")
        if key not in self.entries:
            self._put({key: value}, self._require_room({key: value}), now, live=True)
        return Reply()

    def _is_at(self, key: str, revision: int | None) -> bool:
        return revision is None or revision == (self.entries[key].revision if key in self.entries else ABSENT)

    def _require_room(self, values: dict[str, Value], reserved: int = 0) -> int:
        """Returns the bytes that the store would grow by."""
        growth, budget, find = 0, self.budget, self.entries.get
        self.context.limits.check("name_length", max(map(len, values), default=0), "characters in a key")
        for key, value in values.items():
            if (old := find(key)) is None:
                growth += self._footprint(key, value)
            elif old.live:
                raise Invalid(f"key {quote(key)} of {self} is a shared buffer: write into it, or delete it first")
            else:
                growth += value.size + len(value.layout) - old.value.size - len(old.value.layout)
        if growth - reserved > 0:
            budget.require(growth - reserved, f"this write to {self}")
        return growth

    def _put(self, values: dict[str, Value], growth: int, now: float, *, live: bool = False) -> None:
        self.occupy()
        for watcher in self.watchers:
            watcher.before_replace(values)
        entries, change_log = self.entries, self.context.change_log
        for revision, (key, value) in enumerate(values.items(), self.revision + 1):
            entries[key] = _new(Entry, (value, revision, live))
        self.revision += len(values)
        self.context.counters.bump(self._salt, values)
        if change_log.keeps_values and not live:
            for key, value in values.items():
                change_log.of(self).store(key, Stored(None, (value,)))
        self.account.charge(growth)
        self._writes.add(len(values), now)
        if self.wait_queues:
            self._awaited += filter(self.wait_queues.head, values)

    def _footprint(self, key: str, value: Value) -> int:
        return len(key) + self.budget.footprint(value)

    def explain(self, request: Request, now: float) -> str:
        missing = next((key for key in request.args["keys"] if key not in self.entries), None)
        return f"nobody has set key {quote(missing)} of {self}, which holds {len(self.entries):,} keys"

    def stats(self, now: float) -> dict[str, Any]:
        return {
            "size": len(self.entries),
            "reads": self._reads.total,
            "read_rate": self._reads.rate(now),
            "writes": self._writes.total,
            "write_rate": self._writes.rate(now),
        }


def _one_step(items: Iterator[tuple[str, Entry]], whole: bool) -> dict[str, Entry]:
    """As many of the next items as one step may copy."""
    if not whole:
        return dict(islice(items, 4 * STEP))
    some, size = {}, 0
    for key, entry in islice(items, 2 * STEP):
        some[key], size = entry, size + len(entry.value.layout) + min(entry.value.size, SMALL)
        if size >= CHUNK:
            break
    return some
