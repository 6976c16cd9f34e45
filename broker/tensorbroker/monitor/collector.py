"""Collects the stats of all that a broker holds, and diagnoses it, in steps too short to stall the loop."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator

from tensorbroker.core.engine import Engine
from tensorbroker.core.namespace import Namespace
from tensorbroker.core.weights import Weights
from tensorbroker.monitor import client_list, resource_stats
from tensorbroker.monitor.connection_log import ConnectionLog, Departure
from tensorbroker.monitor.diagnosis import Diagnosis
from tensorbroker.monitor.diagnosis.context import RuleContext
from tensorbroker.monitor.query import Query
from tensorbroker.monitor.resource_stats import Figures, lag_of
from tensorbroker.protocol import KINDS, Request, Session
from tensorbroker.protocol.rights import Rights

_SLICE = 64  # The collector takes so many steps in one turn of the loop.
_MOST_MISSING = 20


class Collector:
    """One pass over the namespaces, and the figures that it has gathered so far. The loop's thread owns it."""

    def __init__(
        self, engine: Engine, connection_log: ConnectionLog, broker: Figures, now: float, sight: Rights
    ) -> None:
        """The pass leaves out what `sight` hides, so that no finding can name it."""
        self.sight, self._may_see = sight, functools.cache(sight.may_see)
        self._engine, self._connection_log, self._broker, self._now = engine, connection_log, broker, now
        self._namespaces: dict[str, Figures] = {}
        self._diagnosis = Diagnosis(broker, self._namespaces)
        self._in_use: set[str] = set()
        self._steps = self._take()

    def advance(self, now: float) -> bool:
        """Takes some steps. True once there are none left."""
        self._now = now
        return len(list(itertools.islice(self._steps, _SLICE))) < _SLICE

    def page(self, query: Query, now: float) -> Figures:
        wanted, connection_log = query.namespace, self._connection_log
        is_shown = self._may_see if wanted is None else lambda name: name == wanted and self._may_see(name)
        clients = [session for session in connection_log.present if is_shown(session.namespace)]
        departed = [gone for gone in reversed(connection_log.departed.values()) if is_shown(gone.namespace)]
        clients, departed = client_list.arrange(clients, query, now), client_list.arrange(departed, query, now)
        is_hidden = wanted is not None and not self._may_see(wanted)
        return {
            "diagnosis": self._diagnosis.findings(wanted, self._in_use, is_hidden=is_hidden),
            "elsewhere": self._diagnosis.elsewhere(wanted),
            "broker": self._broker,
            "namespaces": {name: held for name, held in self._namespaces.items() if wanted in (None, name)},
            "clients": [self._client(session, now) for session in clients[query.page]],
            "departed": [resource_stats.departure(gone, now) for gone in departed[query.page]],
            "paging": query.paging(len(clients), len(departed)),
        }

    def _take(self) -> Iterator[None]:
        sessions: dict[str, list[Session]] = defaultdict(list)
        departed: dict[str, list[Departure]] = defaultdict(list)
        for session in self._connection_log.present:
            if self._may_see(session.namespace):
                sessions[session.namespace].append(session)
        for gone in self._connection_log.departed.values():
            departed[gone.namespace].append(gone)
        self._in_use = set(sessions)
        namespaces = [each for each in self._engine.namespaces.values() if self._may_see(each.name)]
        for namespace in namespaces:
            yield from self._count(namespace, sessions[namespace.name])
        self._diagnosis.note_restart(self._engine.context, sessions, self._now)
        for namespace in namespaces:
            name, lease = namespace.name, self._broker["lease"]
            context = RuleContext(namespace, self._namespaces[name], sessions[name], departed[name], lease, self._now)
            yield from self._diagnosis.examine(context)

    def _count(self, namespace: Namespace, sessions: list[Session]) -> Iterator[None]:
        held = self._namespaces[namespace.name] = {
            "finished": namespace.finished,
            "bytes": namespace.bytes,
            "quota": namespace.quota,
            "idle": None if namespace.last_used is None else self._now - namespace.last_used,
            "clients": len(sessions),
            "producers": sum(session.items_in.total > 0 for session in sessions),
            "consumers": sum(session.items_out.total > 0 for session in sessions),
            "missing": [self._missing(namespace, head) for head in namespace.absent.heads()[:_MOST_MISSING]],
        }
        subscribers: dict[str, list[Session]] = defaultdict(list)
        for session in sessions:
            for name in session.loaded:
                subscribers[name].append(session)
        kinds: dict[str, Figures] = {kind: {} for kind in KINDS}
        held |= kinds
        yield
        for resource in list(namespace.resources.values()):
            following = subscribers.get(resource.name, ())
            kinds[resource.kind][resource.name] = resource_stats.resource(resource, following, self._now)
            yield

    def _missing(self, namespace: Namespace, request: Request) -> Figures:
        side = self._engine.missing.side((namespace.name, request.kind, request.name), self._now)
        return {"kind": request.kind, "name": request.name, "waiting": side.waiting, "stalled": side.stalled(self._now)}

    def _client(self, session: Session, now: float) -> Figures:
        namespace = self._engine.namespaces.get(session.namespace)
        lags = {
            name: lag_of(session, namespace.find(Weights, name) if namespace else None, name, now)
            for name in session.loaded
        }
        return resource_stats.client(session, lags, now)
