"""Requests to the broker itself, which never reach the engine and are never parked."""

import time
from collections.abc import Callable, Iterator

from tensorbroker._errors import Error, LimitExceeded
from tensorbroker.core import inspection
from tensorbroker.core.engine import Engine
from tensorbroker.monitor.query import Query
from tensorbroker.protocol import Reply, Request, integer
from tensorbroker.server.backups import Backups
from tensorbroker.server.responder import Responder
from tensorbroker.server.sessions import Sessions
from tensorbroker.server.stats import Reporter
from tensorbroker.wire import Header


class Admin:
    def __init__(self, engine: Engine, sessions: Sessions, reporter: Reporter, responder: Responder) -> None:
        self._engine, self._sessions, self._reporter, self._responder = engine, sessions, reporter, responder
        self.backups = Backups(engine, sessions)

    def serve(self, request: Request, now: float) -> None:
        getattr(self, "on_" + request.verb)(request, now)

    def on_survey(self, request: Request, now: float) -> None:
        def survey() -> Iterator[None]:
            described = []
            for resource in inspection.survey(self._engine, now):
                if request.session.may_see(resource["namespace"]):
                    described.append(resource)
                if request.session.route is None:
                    return
                yield
            self._tell(request, {"resources": described}, time.monotonic())

        self._engine.context.chores.start(survey())

    def on_peek(self, request: Request, now: float) -> None:
        self._send(request, lambda: inspection.peek(self._engine, request.args), now)

    def on_backup(self, request: Request, now: float) -> None:
        number = integer("the field 'part'", request.args["part"], least=0)
        self._send(request, lambda: self.backups.part(request.session, number, now), now)

    def on_stats(self, request: Request, now: float) -> None:
        def answer(outcome: Header | Error, now: float) -> None:
            self._tell(request, Reply.of(outcome).result if isinstance(outcome, Error) else {"stats": outcome}, now)

        self._reporter.ask(Query.of(request.args), answer, now, request.session)

    def on_explain(self, request: Request, now: float) -> None:
        asked = request.session.open.get(request.args["request"])
        why, parked = asked and self._engine.explain(asked, now), bool(asked and self._engine.is_held_up(asked))
        self._tell(request, {"why": why, "parked": parked, "applied": asked and asked.applied}, now)

    def on_lease(self, request: Request, now: float) -> None:
        session, size = request.session, integer("the field 'size'", request.args["size"])
        segment = self._sessions.loans[session].borrow(size, session.id, now) if session.local else None
        self._tell(request, {"segment": segment}, now)

    def _send(self, request: Request, make: Callable[[], Reply], now: float) -> None:
        """Sends a reply with values, and keeps it until it is confirmed."""
        session = request.session
        if session.congested:
            raise LimitExceeded("this client has yet to confirm the replies that it was sent")
        session.remember(request.id, reply := make())
        self._responder.reply(session, request.id, reply, now)

    def _tell(self, request: Request, result: Header, now: float) -> None:
        """Sends a reply without keeping it, since asking again does no harm."""
        self._responder.tell(request.session, {**result, "id": request.id}, now)
