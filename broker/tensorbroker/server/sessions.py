"""Who is connected, and what happens as a client goes quiet.

A connected client that is silent for a lease, or whose socket closes, is detached: its open requests are dropped.
After a short grace its queue items go to others. Its replies are kept for as long as it may still retry a write.
"""

import heapq
import itertools
from collections import OrderedDict

from tensorbroker._errors import Invalid, quote
from tensorbroker.core.engine import Engine
from tensorbroker.monitor.connection_log import ConnectionLog
from tensorbroker.protocol import WAITING, Reply, Route, Session
from tensorbroker.protocol.heartbeat import receipt_life
from tensorbroker.protocol.settings import Place, misplaced, place
from tensorbroker.shm.pool import Loans, Pool
from tensorbroker.wire import Header

_SLOW, _BURST = 0.1, 3  # A slow client pauses for so many seconds after at most so many messages.
_CROWD = 32  # A crowd has at least so many clients.
_AT_ONCE = 128  # One turn of the loop gives up on at most so many clients.


class Sessions:
    """Every client that is connected or may return, the segments on loan to each, and the timers of the absent."""

    def __init__(self, engine: Engine, pool: Pool, lease: float) -> None:
        self.lease = lease
        self.connected: OrderedDict[Route, Session] = OrderedDict()  # The longest silent comes first.
        self.by_id: dict[str, Session] = {}
        self.loans: dict[Session, Loans] = {}
        self.connection_log = ConnectionLog()
        self.unhurried = 0  # So many messages in a row have come from slow clients that wait for no reply.
        self.busy = False  # `expire` has left some clients for its next call.
        self._engine, self._pool = engine, pool
        self._timers: list[tuple[float, int, Session, int, bool]] = []
        self._ties = itertools.count()

    def agreed_place(self, hello: Header) -> Place | None:
        """The place among the shards that a hello gives this broker, if any. Raises if the broker has another.

        The broker's place in a namespace is that of its tables, or else the one that its connected clients gave it.
        So a client that lists the shards in another order is kept out, even if it would use none of those tables.
        """
        if hello.get("shard") is None:
            return None
        asked, name = place("the field 'shard'", hello["shard"]), hello["namespace"]
        namespace = self._engine.namespaces.get(name)
        tables = (resource.settings.get("shard") for resource in namespace.resources.values()) if namespace else ()
        clients = (s.shard for s in self.connected.values() if s.namespace == name and s.id != hello["client"])
        found = next(filter(None, itertools.chain(tables, clients)), asked)
        if found != asked:
            raise Invalid(misplaced(f"namespace {quote(name)}", found, asked))
        return asked

    def attach(self, route: Route, hello: Header, now: float) -> Session:
        session = self.by_id.get(hello["client"]) or Session(hello["client"], hello["patience"], now)
        for previous in {session, self.connected.get(route, session)}:
            self.detach(previous, now, "reconnected")
        self._engine.context.limits.check("clients", len(self.connected) + 1, "connected clients")
        session.route, session.attempt, session.heard, session.local = route, hello["attempt"], now, False
        if not session.namespace:
            session.namespace, session.name, session.host = hello["namespace"], hello["name"], hello["host"]
            session.pid = hello["pid"]
        self.connected[route] = self.by_id[session.id] = session
        self.loans[session] = Loans(self._pool)
        self.connection_log.join(session, now)
        return session

    def remember(self, now: float, client: str, request_id: int, patience: float, result: Header) -> Session:
        """Keeps the reply to a write that an earlier run applied, should its client retry it."""
        if client not in self.by_id:
            self.by_id[client] = Session(client, patience, now)
            self._await_return(self.by_id[client], now)
        self.by_id[client].remember(request_id, Reply(result, written=("", "")))
        return self.by_id[client]

    def heard_from(self, route: Route, now: float) -> Session | None:
        session = self.connected.get(route)
        if session is not None:
            session.burst = session.burst + 1 if now - session.heard < _SLOW else 0
            self.unhurried = self.unhurried + 1 if session.burst < _BURST else 0
            session.heard = now
            self.connected.move_to_end(route)
        return session

    def is_slow_crowd(self) -> bool:
        return min(self.unhurried, len(self.connected)) >= _CROWD

    def detach(self, session: Session, now: float, reason: str = "disconnected") -> None:
        if self._disconnect(session, now, reason):
            self._schedule(now + min(1.0, self.lease / 4), session, final=False)

    def dismiss(self, session: Session, now: float, reason: str = "closed") -> None:
        """Forgets a client that said goodbye, or can no longer come back."""
        self._disconnect(session, now, reason)
        session.dismissed = True
        self._engine.forget(session, now)
        session.confirm(list(session.replies))
        del self.by_id[session.id]

    def is_transferring(self) -> bool:
        return any(
            session.downloads or any(request.state not in WAITING for request in session.open.values())
            for session in self.connected.values()
        )

    def expire(self, now: float) -> None:
        left = _AT_ONCE
        while left and self.connected and (session := next(iter(self.connected.values()))).heard + self.lease < now:
            self.detach(session, now, "silent")
            left -= 1
        self.connection_log.tick(now)
        while left and self._timers and self._timers[0][0] <= now:
            left -= 1
            _, _, session, attempt, final = heapq.heappop(self._timers)
            if self.by_id.get(session.id) is not session or session.attempt != attempt or session.route:
                continue
            if final:
                self.dismiss(session, now)
            else:
                self._engine.forget(session, now)
                self._await_return(session, now)
        self.busy = not left

    def _await_return(self, session: Session, now: float) -> None:
        self._schedule(now + receipt_life(session.patience, self.lease), session, final=True)

    def _disconnect(self, session: Session, now: float, reason: str) -> bool:
        if session.route is None:
            return False
        del self.connected[session.route]
        session.route, session.local = None, False
        self.loans.pop(session).abandon()
        self.connection_log.leave(session, reason, now)
        self._engine.interrupt(session, now)
        return True

    def _schedule(self, when: float, session: Session, *, final: bool) -> None:
        heapq.heappush(self._timers, (when, next(self._ties), session, session.attempt, final))
