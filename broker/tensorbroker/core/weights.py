"""The newest version of some weights, and the deltas that led to it. Older ones last only while they are sent."""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorbroker._errors import Error, Invalid, fresh, quote
from tensorbroker.core.budget import UPLOAD
from tensorbroker.core.chores import Pause
from tensorbroker.core.effects import Announce, EntryKey, Stored
from tensorbroker.core.resource import Outcome, Resource, Scope, Steps, Wait, ago, declared
from tensorbroker.protocol import (
    Meter,
    Reply,
    Request,
    RequestEvent,
    RequestState,
    Session,
    Settings,
    WeightsVersion,
    integer,
)
from tensorbroker.protocol.weights_version import Link, is_new, needs_data, only_of, recent
from tensorbroker.wire import CHUNK, SMALL, Value
from tensorbroker.wire.delta import Delta

_MOST_MARKS = 256
_SHARE = 20  # Deltas leave this share of the memory limit free, unless they are within `_BORROWED`.
_BORROWED = 16  # Deltas of up to this share of their model are kept wherever there is any memory.


class Weights(Resource):
    """The newest version. The lineage in its stamp rises whenever a number may be used again.

    That is so after any restart, since the folder may be an older copy, or have lost its tail. The version that was
    recovered keeps its stamp, so nobody loads it twice, and the next one begins a new lineage.
    """

    kind = "weights"

    def __init__(self, name: str, settings: Settings, namespace: Scope, now: float) -> None:
        super().__init__(name, settings, namespace, now)
        self.version = namespace.versions[name] = 0
        self.newest = WeightsVersion(self.context.limits)
        self.publishes, self.pushes, self.fetches = Meter(now), Meter(now), Meter(now)
        self.history = PublishTimes()
        self.deltas = self.saved_bytes = 0
        self._is_patching = False
        self._claims: dict[Session, int] = {}  # These clients are uploading the versions with these numbers.
        self._lineage = self.origin
        self._recovered: tuple[int, int] | None = None  # This is the stamp that the broker started with.
        self._recovered_keys: list[EntryKey] = []
        self._set_aside = 0  # The next version may take so many bytes as it arrives, however full the broker is.
        self._arriving: Request | None = None  # This upload has those bytes.

    def restore(self, entries: Mapping[EntryKey, Stored], now: float) -> None:
        self.occupy()
        for key, (version, (tree, meta)) in entries.items():
            self._lineage = max(self.origin, integer("the lineage", key, least=0))
            self._adopt(Stored(integer("version", version), (tree, meta)))
        self.context.skip_origins(self._lineage)
        self._recovered, self._recovered_keys = (self._lineage, self.version), list(entries)

    def renumber(self, origin: int) -> None:
        self.origin = self._lineage = origin
        self._recovered = origin, self.version
        if self.version:
            self._adopt(Stored(self.version, self.newest.values))

    def close(self) -> None:
        del self.namespace.versions[self.name]
        self.budget.keep_aside(-self._set_aside)
        self._keep_links(())
        self.newest = WeightsVersion(self.context.limits)

    def place_of(self, stamp: Sequence[int]) -> int:
        """The version that a client's stamp stands for, or 0 if it is of weights that the broker has lost."""
        lineage, version = stamp
        known = (self._lineage, self.version), self._recovered or (0, 0)
        return version if any(lineage == own and version <= newest for own, newest in known) else 0

    def prepaid(self, request: Request) -> int:
        if self._arriving is None or self._arriving.state is RequestState.CLOSED:
            self._arriving = request
        return self._set_aside if self._arriving is request else 0

    def listing(self, start: int) -> Iterable[tuple[int, str, Value]]:
        return list(zip(range(2), ("data", "meta"), self.newest.values, strict=False))[start:]

    def forget(self, session: Session, now: float) -> None:
        self._claims.pop(session, None)

    def on_claim(self, request: Request, now: float) -> Outcome:
        """Numbers a version that will take a while to arrive. `pending` is the client's last, if still on its way."""
        pending = request.args.get("pending")
        version = self._number(request.args.get("version"), max(self.version, pending or 0))
        if pending is None:  # Otherwise the memory that this version needs is still reserved for the pending one.
            self.budget.require(request.args["size"] - self._set_aside, f"version {version} of {self}")
        self.occupy()
        self._claims[request.session] = version
        return Reply({"version": version})

    def on_publish(self, request: Request, now: float) -> Outcome:
        """With a `base`, the first value is a delta from that version. A client whose delta is refused sends all."""
        asked = request.args.get("version")
        if request.args.get("claimed") and integer("version", asked) < self.version:  # It was overtaken on its way.
            return Reply(self.newest.notice())
        version, values = self._number(asked, self.version), declared(request, 2)
        if request.args.get("base") is not None:
            self._require_base(request)
            if self._is_patching:
                raise Invalid(f"{self} is applying another delta; send the whole version")
            return RequestEvent.PULL if request.values is None else self._patch(request, version, now)
        self._require_room(sum(map(self.budget.footprint, values)) - request.reserved, version)
        if request.values is None:
            return RequestEvent.PULL
        self.occupy()
        changes = self.context.change_log.of(self)
        if self._is_recovered:
            self._lineage = self.context.new_origin(now)
            changes.drop(self._recovered_keys)
        self._adopt(stored := Stored(version, values))
        changes.store(self._key, stored)
        return self._published(now)

    def _patch(self, request: Request, version: int, now: float) -> Steps:
        """Has another thread make the new version, for which it holds memory as an upload does."""
        assert request.values is not None
        delta, meta = Delta(request.values[0], self.context.limits), request.values[1]
        whole = Value(delta.layout, delta.whole_size, ())
        self._require_room(self.budget.footprint(whole) + self.budget.footprint(meta) - request.reserved, version)
        room = max(whole.size - self.prepaid(request), 0) if whole.size > CHUNK else 0
        self.budget.require(room, f"version {version} of {self}")
        pause, outcomes = Pause(), list[tuple[Value | Error, float]]()

        def patched(outcome: Value | Error, now: float) -> None:
            outcomes.append((outcome, now))
            self.budget.charge(-room, UPLOAD)
            self._is_patching = False
            pause.end()

        self.budget.charge(room, UPLOAD)
        self._is_patching = True
        self.context.patch(self.newest.values[0], [delta], self.context.limits, now, patched)
        yield pause
        tree, now = outcomes.pop()
        if isinstance(tree, Error):
            raise fresh(tree)
        self._require_base(request)
        version = self._number(request.args.get("version"), self.version)  # Another client may have claimed one.
        self._adopt(stored := Stored(version, (tree, meta)), [*self.newest.links, Link(request.args["base"], delta)])
        self.context.change_log.of(self).patch(self._key, stored, delta.value)
        self.deltas += 1
        self.saved_bytes += 0 if request.session.local else tree.size - delta.value.size
        self.notify()
        return self._published(now)

    def _require_base(self, request: Request) -> None:
        """The first version of a lineage comes whole, since it begins anew in the journal too."""
        if request.args["base"] != self.newest.stamp or self._is_recovered:
            raise Invalid(f"{self} cannot take a delta from {quote(request.args['base'])}; send the whole version")

    def _require_room(self, size: int, version: int) -> None:
        leeway = SMALL if self.version else 0  # A counter in its meta may have gained a byte.
        self.budget.require(size - self._whole_bytes, f"version {version} of {self}", leeway)

    @property
    def _is_recovered(self) -> bool:
        """Whether the newest version is the one that the broker started with."""
        return self._recovered is not None and self._recovered[0] == self._lineage

    @property
    def _key(self) -> int:
        return 0 if self._lineage == self.origin else self._lineage

    def _published(self, now: float) -> Reply:
        self.publishes.add(1, now)
        self.history.add(self.version, now)
        self.context.change_log.emit(Announce((self.namespace.name, self.name), self.newest, self.pushes))
        for drop_stale in self.namespace.followers.get(self.name, ()):
            drop_stale()
        return Reply(self.newest.notice())

    def _number(self, asked: int | None, newest: int) -> int:
        version = integer("version", max([newest, *self._claims.values()]) + 1 if asked is None else asked)
        if version <= newest:
            raise Invalid(f"{self} is at version {newest}, and version {version} would not move it forward")
        return version

    @property
    def _whole_bytes(self) -> int:
        return sum(map(self.budget.footprint, self.newest.values))

    def _adopt(self, stored: Stored, links: Sequence[Link] = ()) -> None:
        """Of the `links`, it keeps those that a subscriber could want, in memory that nothing else needs."""
        self.version = self.namespace.versions[self.name] = stored.info
        self.newest = WeightsVersion(self.context.limits, [self._lineage, self.version], stored.values)
        size, budget = self.newest.size, self.budget
        before, self._set_aside = self._set_aside, size + SMALL if size > CHUNK else 0
        budget.keep_aside(self._set_aside - before)
        self.account.charge(self._whole_bytes - self.account.bytes)
        if links or self._drop_links in budget.caches:
            # Queues may have taken all but the room for the next version, of which a few deltas may borrow a little.
            room = max(budget.spare(_SHARE), min(size // _BORROWED, budget.free))
            self._keep_links(recent(links, min(room, size)))
            self.account.charge(sum(link.size for link in self.newest.links))

    def _keep_links(self, links: Sequence[Link]) -> None:
        self.newest.links = links
        for budget in self.budget, self.budget.whole:
            if links:
                budget.caches[self._drop_links] = None
            else:
                budget.caches.pop(self._drop_links, None)

    def _drop_links(self) -> None:
        self._keep_links(())
        self.account.charge(self._whole_bytes - self.account.bytes)

    def on_fetch(self, request: Request, now: float) -> Outcome:
        """`have` is the stamp that the client has loaded. With `held`, `pushed` or `notice` it needs no data."""
        args, newest, only = request.args, self.newest, only_of(request.args)
        if not is_new(newest.stamp, args.get("have"), args["min_version"]):
            if not args.get("wait"):
                return Reply(newest.notice(only))
            self.require_running()
            return Wait(args["min_version"])
        notice = newest.notice(only)
        pushed = args.get("pushed") and newest.push(only)
        if pushed or args.get("notice") or not needs_data(newest.stamp, args):
            return Reply(notice)
        self.fetches.add(1, now)
        result, values = newest.answer(args, mapped=request.session.local)
        if "bases" in result:
            self.saved_bytes += result["size"] - sum(value.size for value in values)
        return Reply(result, values, common="bases" not in result)

    def explain(self, request: Request, now: float) -> str:
        if not self.version:
            return f"nobody has published {self} yet"
        wanted = max(request.args["min_version"], self.version + 1)
        return f"{self} is at version {self.version}, not yet {wanted}; {ago(self.publishes.last, now, 'publish')}"

    def stats(self, now: float) -> dict[str, Any]:
        return {
            "version": self.version,
            "publishes": self.publishes.total,
            "publish_rate": self.publishes.rate(now),
            "pushes": self.pushes.total,
            "fetches": self.fetches.total,
            "deltas": self.deltas,
            "saved_bytes": self.saved_bytes,
        }


class PublishTimes:
    """When versions came out. Old ones are thinned, so a lag in seconds may be a fifth too low, but never too high."""

    def __init__(self) -> None:
        self._marks: list[tuple[int, float]] = []
        self._first, self._count = 0.0, 0

    @property
    def interval(self) -> float | None:
        """The mean time between publishes."""
        return (self._marks[-1][1] - self._first) / (self._count - 1) if self._count > 1 else None

    def add(self, version: int, now: float) -> None:
        if not self._count:
            self._first = now
        self._count += 1
        if len(self._marks) >= _MOST_MARKS:
            self._thin(now)
        self._marks.append((version, now))

    def superseded(self, version: int) -> float | None:
        """When a version newer than this one came out, if one has in this run of the broker."""
        index = bisect.bisect_right(self._marks, version, key=lambda mark: mark[0])
        return self._marks[index][1] if index < len(self._marks) else None

    def _thin(self, now: float) -> None:
        kept = self._marks[:1]
        for mark, following in zip(self._marks[1:], self._marks[2:], strict=False):
            if now - following[1] < 0.8 * (now - kept[-1][1]):
                kept.append(mark)
        self._marks = [*kept, self._marks[-1]]
