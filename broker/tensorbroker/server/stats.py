"""Answers requests for stats. docs/stats.md lists their keys.

The stats are collected a slice in each turn of the loop, so a large broker goes on serving.
"""

import dataclasses
import socket
from collections import Counter, deque
from typing import Any

from tensorbroker.config.options import Config
from tensorbroker.core.engine import Engine, fault
from tensorbroker.core.replay import compiled
from tensorbroker.core.waiting_room import WAITING_ROOM
from tensorbroker.monitor.collector import Collector
from tensorbroker.monitor.loop_stats import LoopStats
from tensorbroker.monitor.query import Query, StatsCallback
from tensorbroker.protocol import Session
from tensorbroker.protocol.rights import Rights
from tensorbroker.server.sessions import Sessions
from tensorbroker.shm.pool import Pool

_Asked = tuple[Query, StatsCallback, Session | None]


class Reporter:
    """The collection under way, and who asked for it. All who ask meanwhile share the next collection."""

    def __init__(self, engine: Engine, sessions: Sessions, pool: Pool, now: float) -> None:
        self.loop_stats = LoopStats(sessions.lease, now)
        self._engine, self._sessions, self._pool = engine, sessions, pool
        self.limits = dataclasses.asdict(engine.context.limits)
        self._collector: Collector | None = None
        self._current: deque[_Asked] = deque()
        self._next: deque[_Asked] = deque()
        self._open: Counter[Session | None] = Counter()
        self._start: dict[str, Any] = {"address": None, "needs_key": False, "recovered": 0}

    @property
    def busy(self) -> bool:
        return bool(self._current or self._next)

    def note_start(self, config: Config) -> None:
        """Is called once the journal is read."""
        bind, recovered = config.bind, self._engine.context.recovered
        address = bind if bind == bind.reachable() else bind._replace(host=socket.gethostname())
        self._start.update(address=address.url(), needs_key=config.keys is not None, recovered=recovered)

    def ask(self, query: Query, answer: StatsCallback, now: float, session: Session | None = None) -> None:
        """A small broker answers at once, and a large one in a later `advance`."""
        if session is not None:
            self._engine.context.limits.check("parked_requests", self._open[session] + 1, "open requests of one client")
        self._open[session] += 1
        self._next.append((query, answer, session))
        if not self._current:
            self.advance(now)

    def advance(self, now: float) -> None:
        if not self._current:
            if not self._next:
                return
            self._current, self._next = self._next, self._current
        is_first_turn = self._collector is None
        query, answer, session = self._current[0]
        try:
            sight = Rights() if session is None else session.rights.sight
            if self._collector is None or self._collector.sight != sight:
                self._collector = Collector(self._engine, self._sessions.connection_log, self._broker(now), now, sight)
            if not self._collector.advance(now):
                return
            if is_first_turn and (query.search or query.sort):  # Each goes through every client, so they take turns.
                return
            if session is None or session.route is not None:
                answer(self._collector.page(query, now), now)
        except Exception as error:  # A fault in the stats is no reason to stop serving.
            self._collector = None
            answer(fault(error, "the stats could not be taken"), now)
        self._current.popleft()
        self._open[session] -= 1
        if not self._open[session]:
            del self._open[session]
        if not self._current:
            self._collector = None

    def _broker(self, now: float) -> dict[str, Any]:
        context = self._engine.context
        return {
            **self.loop_stats.stats(now),
            **self._start,
            "lease": self._sessions.lease,
            "compiled": compiled.kernels is not None,
            "bytes": context.budget.used,
            "max_memory": context.budget.limit,
            "waiting_bytes": self._engine.waiting_bytes,
            "max_waiting_bytes": WAITING_ROOM,
            **self._sessions.connection_log.stats(now),
            "max_clients": context.limits.clients,
            "resources": context.resources,
            "max_resources": context.limits.resources,
            "shm": self._pool.stats(),
            "journal": context.change_log.stats(),
            "limits": self.limits,
        }
