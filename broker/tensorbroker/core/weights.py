"""The newest version of some weights. Older ones live on only while they are being sent."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tensorbroker._errors import Invalid
from tensorbroker.core.budget import footprint
from tensorbroker.core.change_log import Announce, EntryKey, Stored
from tensorbroker.core.resource import Outcome, Pull, Resource, Wait, ago, declared
from tensorbroker.protocol.meter import Meter
from tensorbroker.protocol.server_session import Reply, Request, Session
from tensorbroker.protocol.settings import Settings, integer
from tensorbroker.protocol.weights_version import PUSH_LIMIT, WeightsVersion, is_new, needs_data, only_of

if TYPE_CHECKING:
    from tensorbroker.core.namespace import Namespace


class Weights(Resource):
    """Its lineage is its origin, which rises whenever the versions start again."""

    kind = "weights"

    def __init__(self, name: str, settings: Settings, namespace: "Namespace", now: float) -> None:
        super().__init__(name, settings, namespace, now)
        self.version = 0
        self.newest = WeightsVersion(self.context.limits)
        self.publishes, self.pushes, self.fetches = Meter(now), Meter(now), Meter(now)
        self._claims: dict[Session, int] = {}  # the numbers of versions that are on their way

    def restore(self, entries: Mapping[EntryKey, Stored], now: float) -> None:
        for version, (tree, meta) in entries.values():
            self._adopt(Stored(integer("version", version), (tree, meta)))

    def handle(self, request: Request, now: float) -> Outcome:
        match request.verb:
            case "claim":
                return self._claim(request)
            case "publish":
                return self._publish(request, now)
            case "fetch":
                return self._fetch(request, now)
        return Reply({"settings": self.settings})

    def forget(self, session: Session, now: float) -> None:
        self._claims.pop(session, None)

    def _claim(self, request: Request) -> Outcome:
        """Numbers a version that will take a while to arrive. `pending` is that client's last, if it has yet to."""
        pending = request.args.get("pending")
        version = self._number(request.args.get("version"), max(self.version, pending or 0))
        if pending is None:  # else the memory that it will take is still reserved for that one
            self.context.budget.require(request.args["size"], f"version {version} of {self}")
        self._claims[request.session] = version
        return Reply({"version": version})

    def _publish(self, request: Request, now: float) -> Outcome:
        asked = request.args.get("version")
        if request.args.get("claimed") and integer("version", asked) < self.version:  # overtaken on its way
            return Reply(self.newest.notice())
        version, values = self._number(asked, self.version), declared(request, 2)
        growth = sum(map(footprint, values)) - self.bytes
        self.context.budget.require(growth - request.reserved, f"version {version} of {self}")
        if request.values is None:
            return Pull()
        self._adopt(stored := Stored(version, values))
        self.publishes.add(1, now)
        self.context.change_log.stored(self, 0, stored)
        self.context.change_log.emit(Announce(self, self.newest))
        self.namespace.published(self.name)
        return Reply(self.newest.notice())

    def _number(self, asked: int | None, newest: int) -> int:
        version = integer("version", max([newest, *self._claims.values()]) + 1 if asked is None else asked)
        if version <= newest:
            raise Invalid(f"{self} is at version {newest}, and version {version} would not move it forward")
        return version

    def _adopt(self, stored: Stored) -> None:
        self.version = stored.info
        self.newest = WeightsVersion(self.context.limits, [self.origin, self.version], stored.values)
        self.charge(sum(map(footprint, stored.values)) - self.bytes)

    def _fetch(self, request: Request, now: float) -> Outcome:
        """`have` is what the subscriber's target holds. `held`, `pushed` and `notice` say that it can get the data
        elsewhere."""
        args, newest, only = request.args, self.newest, only_of(request.args)
        if not is_new(newest.stamp, args.get("have"), args["min_version"]):
            if not args.get("wait"):
                return Reply(newest.notice(only))
            self.require_running()
            return Wait(args["min_version"])
        notice = newest.notice(only)
        pushed = args.get("pushed") and notice["size"] <= PUSH_LIMIT
        if pushed or args.get("notice") or not needs_data(newest.stamp, args):
            return Reply(notice)
        self.fetches.add(1, now)
        return Reply(notice, newest.part(only, mapped=request.session.local), common=True)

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
