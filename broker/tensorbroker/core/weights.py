"""The newest version of some weights. Older ones live on only while they are being sent."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorbroker._errors import Invalid
from tensorbroker.core.budget import weight
from tensorbroker.core.recorder import Announce, Key, Stored
from tensorbroker.core.resource import Outcome, Pull, Resource, Wait, ago, declared
from tensorbroker.protocol.meter import Meter
from tensorbroker.protocol.session import Reply, Request
from tensorbroker.protocol.settings import Settings, integer
from tensorbroker.wire.value import Value

if TYPE_CHECKING:
    from tensorbroker.core.namespace import Namespace

PUSH_LIMIT = 256 << 20
"""Larger versions are always fetched: PUB would pin several of them for each slow subscriber."""


class Weights(Resource):
    kind = "weights"

    def __init__(self, name: str, settings: Settings, home: "Namespace", now: float) -> None:
        super().__init__(name, settings, home, now)
        self.version = 0
        self.values: Sequence[Value] = ()  # the tree and its meta
        self.publishes, self.pushes, self.fetches = Meter(now), Meter(now), Meter(now)

    @property
    def stamp(self) -> list[int] | None:
        """Lineage and version. The lineage rises whenever the versions start again."""
        return [self.origin, self.version] if self.version else None

    @property
    def size(self) -> int:
        return sum(value.size for value in self.values)

    @property
    def notice(self) -> dict[str, Any]:
        return {"stamp": self.stamp, "size": self.size}

    def restore(self, entries: Mapping[Key, Stored], now: float) -> None:
        for version, (tree, meta) in entries.values():
            self.version, self.values = integer("version", version), (tree, meta)
            self.charge(sum(map(weight, self.values)) - self.bytes)

    def handle(self, request: Request, now: float) -> Outcome:
        match request.verb:
            case "publish":
                return self._publish(request, now)
            case "fetch":
                return self._fetch(request, now)
        return Reply({"settings": self.settings})

    def _publish(self, request: Request, now: float) -> Outcome:
        asked = request.args.get("version")
        version = integer("version", self.version + 1 if asked is None else asked)
        if version <= self.version:
            raise Invalid(f"{self} is at version {self.version}, and version {version} would not move it forward")
        values = declared(request, 2)
        growth = sum(map(weight, values)) - self.bytes
        self.commons.budget.require(growth - request.reserved, f"version {version} of {self}")
        if request.values is None:
            return Pull()
        self.version, self.values = version, values
        self.charge(growth)
        self.publishes.add(1, now)
        self.commons.recorder.stored(self, 0, Stored(version, values))
        self.commons.recorder.emit(Announce(self.home.name, self.name, self.notice, values))
        self.home.published(self.name)
        return Reply(self.notice)

    def _fetch(self, request: Request, now: float) -> Outcome:
        """`have` is what the subscriber's target holds. `held` and `pushed` say that it can get the data elsewhere."""
        args, notice = request.args, self.notice
        if self.version < max(args["min_version"], 1) or self.stamp == args.get("have"):
            if not args.get("wait"):
                return Reply(notice)
            self.require_running()
            return Wait(args["min_version"])
        if self.stamp == args.get("held") or (args.get("pushed") and self.size <= PUSH_LIMIT):
            return Reply(notice)
        self.fetches.add(1, now)
        return Reply(notice, self.values)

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
        }
