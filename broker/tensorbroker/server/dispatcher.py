"""Between the sockets and the core: messages become requests, and effects become messages."""

import hmac
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorbroker._errors import Error, Invalid, LimitExceeded, Unauthorized, Unavailable, quote
from tensorbroker.core import inspection
from tensorbroker.core.budget import Budget
from tensorbroker.core.engine import Engine
from tensorbroker.core.recorder import Announce, Answer, Removed, Upload
from tensorbroker.core.resource import Commons
from tensorbroker.memory.pool import SHARED, Pool
from tensorbroker.protocol.operations import HELLO, INT, check_fields, list_of
from tensorbroker.protocol.session import Reply, Request, Session
from tensorbroker.protocol.settings import integer, text
from tensorbroker.server import stats
from tensorbroker.server.config import Config
from tensorbroker.server.roster import Roster
from tensorbroker.wire import cargo
from tensorbroker.wire import header as headers
from tensorbroker.wire.header import Header
from tensorbroker.wire.value import Frame, Value

log = logging.getLogger("tensorbroker")

_CHUNKS_IN_FLIGHT = 4

Send = Callable[[Sequence[Frame]], bool]
"""Sends `[route, header, *frames]`. False if that peer is gone, or has stopped reading."""


class Dispatcher:
    def __init__(
        self, config: Config, pool: Pool, send: Send, announce: Callable[[Announce], None], now: float
    ) -> None:
        self.config, self.pool, self.started = config, pool, now
        self.commons = Commons(config.limits, Budget(config.max_memory), self._allocate, time.time() - now)
        self.engine = Engine(self.commons)
        self.roster = Roster(self.engine, pool, config.lease)
        self.epoch = secrets.token_hex(8)  # of this run
        self._send, self._announce = send, announce

    def receive(self, route: bytes, head: bytes, frames: Sequence[Frame], now: float) -> None:
        header: Header = {}
        try:
            self.config.limits.check("header_bytes", len(head), "bytes in one header")
            header = headers.unpack(head)
            if type(header.get("op")) is not str:
                raise Invalid(f"the field 'op' must be str, not {quote(header.get('op'))}")
            if header["op"] == "hello":
                self._hello(route, header, now)
            elif session := self.roster.heard_from(route, now):
                session.bytes_in.add(len(head) + sum(map(len, frames)), now)
                self._handle(session, header, frames, now)
            else:
                self._refuse(route, header, Unavailable("this connection must say hello first"), op="rejoin")
        except Error as error:
            self._refuse(route, header, error)
        except Exception as error:
            log.exception("a message could not be handled")
            self._refuse(route, header, Error(f"the broker failed: {quote(error)}"))
        self.flush(now)

    def flush(self, now: float) -> None:
        """Carries out the core's effects."""
        effects = self.commons.recorder.effects
        while effects:
            effect = effects.popleft()
            if isinstance(effect, Answer):
                self._reply(effect.request.session, effect.request.id, effect.reply, now)
            elif isinstance(effect, Upload) and effect.again:
                self.tell(effect.request.session, {"op": "again", "id": effect.request.id}, now)
            elif isinstance(effect, Upload):
                self._pull(effect.request, 0, _CHUNKS_IN_FLIGHT, now)
            elif isinstance(effect, Removed):
                for session in [
                    other for other in self.roster.connected.values() if other.namespace == effect.namespace
                ]:
                    self.tell(session, {"op": "removed", "kind": effect.kind, "name": effect.name}, now)
            else:
                self._announce(effect)

    def tell(self, session: Session, header: Header, now: float, frames: Sequence[Frame] = ()) -> None:
        if session.route is not None:
            head = headers.pack(header)
            session.bytes_out.add(len(head) + sum(map(len, frames)), now)
            if not self._send([session.route, head, *frames]):
                self.roster.detach(session, now)

    def turn_away(self, route: bytes) -> None:
        self._refuse(route, {}, Unauthorized("this client's key has been revoked"), op="rejoin")

    def stats(self, now: float) -> dict[str, Any]:
        return stats.snapshot(self.engine, self.roster, self.pool, now - self.started, now)

    def _hello(self, route: bytes, hello: Header, now: float) -> None:
        check_fields(hello, HELLO)
        still_open = set(list_of(int, hello, "open"))
        for field in "client", "namespace", "name", "host":
            self.config.limits.check("name_length", len(text(field, hello[field])), f"characters in the {field}")
        known = self.roster.sessions.get(hello["client"])
        if known and hello["attempt"] <= known.attempt:
            raise Invalid("this hello was overtaken by a later one")
        session = self.roster.attach(route, hello, now)
        session.confirm(session.replies.keys() - still_open)
        welcome = {
            "op": "welcome",
            "epoch": self.epoch,
            "session": session.token,
            "lease": self.config.lease,
            "limits": stats.limits(self.config.limits),
            "pub": self.config.pub.port,
            "shm": self.pool.folder and str(self.pool.folder.path),
        }
        self.tell(session, welcome, now)

    def _handle(self, session: Session, header: Header, frames: Sequence[Frame], now: float) -> None:
        if "confirm" in header:
            session.confirm(list_of(int, header, "confirm"))
            self.engine.decongest(session, now)
        for field in "release", "retire":
            if field in header:
                for name in list_of(str, header, field):
                    self.roster.holdings[session].release(name, retire=field == "retire")
        match header["op"]:
            case "ping":
                self.tell(session, {"op": "pong"}, now)
            case "note":
                pass
            case "prove":
                nonce, folder = header.get("nonce"), self.pool.folder
                session.local = bool(folder and isinstance(nonce, bytes) and hmac.compare_digest(nonce, folder.nonce))
            case "bye":
                self.tell(session, {"op": "bye"}, now)
                self.roster.dismiss(session, now)
            case _:
                check_fields(header, {"id": INT})
                self._handle_request(session, header, frames, now)

    def _handle_request(self, session: Session, header: Header, frames: Sequence[Frame], now: float) -> None:
        op, request_id = header["op"], header["id"]
        request = session.open.get(request_id)
        if op == "chunk":
            if request is not None and request.uploading and not request.again:
                self._take_chunk(request, frames, now)
        elif request is not None:
            if op == "cancel":
                self.engine.fail(request, Error("cancelled"), now)
            elif request.again:
                self._replace(request, header, frames, now)
        elif (reply := session.replies.get(request_id)) is not None:
            self._reply(session, request_id, reply, now)
        elif op == "cancel":
            raise Error("cancelled")
        else:
            self._start(session, header, frames, now)

    def _start(self, session: Session, header: Header, frames: Sequence[Frame], now: float) -> None:
        limits = self.config.limits
        limits.check("parked_requests", len(session.open) + len(session.replies) + 1, "open requests of one client")
        request = self._parse(session, header, frames, now)
        if request.verb == "peek":
            if session.congested:
                raise LimitExceeded("this client has yet to confirm the replies that it was sent")
            reply = inspection.peek(self.engine, request.args)
            session.remember(request.id, reply)
            self._reply(session, request.id, reply, now)
        elif request.kind == "broker":
            self.tell(session, {**self._answer_at_once(request, now), "id": request.id}, now)
        else:
            self.engine.submit(request, now)

    def _parse(self, session: Session, header: Header, frames: Sequence[Frame], now: float) -> Request:
        request = session.parse(header, self.config.limits, now)
        if frames or header.get("values"):
            arrival = cargo.Arrival(
                header.get("values") or (), self.config.limits, self.roster.holdings[session].attach
            )
            arrival.add(frames)
            if not arrival.complete and (frames or not header.get("deferred")):
                got = sum(map(len, frames))
                raise Invalid(f"the values declare {arrival.expected:,} bytes, but {len(frames)} frames hold {got:,}")
            request.arrival, request.size = arrival, arrival.expected
            request.values = arrival.unload(bytes) if arrival.complete else None
        return request

    def _replace(self, request: Request, header: Header, frames: Sequence[Frame], now: float) -> None:
        """Takes a request that was asked for again. It keeps its place in line."""
        try:
            whole = self._parse(request.session, {**header, "op": request.args["op"], "whole": True}, frames, now)
        except Error as error:
            self.engine.fail(request, error, now)
            return
        request.args, request.arrival, request.size, request.values = (
            whole.args,
            whole.arrival,
            whole.size,
            whole.values,
        )
        self.engine.uploaded(request, now)

    def _answer_at_once(self, request: Request, now: float) -> Header:
        """Requests to the broker itself. Their replies are not kept, since asking again does no harm."""
        session = request.session
        if request.verb == "stats":
            return {"stats": self.stats(now)}
        if request.verb == "survey":
            return inspection.survey(self.engine, now).result
        if request.verb == "explain":
            asked = session.open.get(request.args["request"])
            return {
                "why": asked and self.engine.explain(asked, now),
                "parked": bool(asked and self.engine.is_held_up(asked)),
            }
        size = integer("the field 'size'", request.args["size"])
        lease = self.pool.lease(size, session.id, now) if session.local else None
        if lease is not None:
            self.roster.holdings[session].lend(lease)
        return {"segment": lease and lease.segment}

    def _take_chunk(self, request: Request, frames: Sequence[Frame], now: float) -> None:
        assert request.arrival is not None
        try:
            request.arrival.add(frames)
        except Invalid as error:
            self.engine.fail(request, error, now)
            return
        if request.arrival.complete:
            request.values = request.arrival.unload(bytes)
            self.engine.uploaded(request, now)
        else:
            self._pull(request, request.pulled, request.pulled + 1, now)

    def _pull(self, request: Request, start: int, stop: int, now: float) -> None:
        request.pulled = stop
        self.tell(request.session, {"op": "pull", "id": request.id, "start": start, "stop": stop}, now)

    def _reply(self, session: Session, request_id: int, reply: Reply, now: float) -> None:
        """Sends a reply once on each connection, if it is still owed."""
        if (
            session.route is None
            or reply.held
            or session.replies.get(request_id) is not reply
            or request_id in session.sent
        ):
            return
        session.sent.add(request_id)
        header = {**reply.result, "id": request_id}
        if not reply.values:
            self.tell(session, header, now)
            return
        holdings = self.roster.holdings[session]
        header["values"], messages = cargo.load(reply.values, lambda value: session.local and holdings.lend(value))
        for frames in messages:
            self.tell(session, header, now, frames)
            header = {"op": "chunk", "id": request_id}

    def _refuse(self, route: bytes, header: Header, error: Error, **fields: str) -> None:
        request_id = header.get("id") if type(header.get("id")) is int else None
        self._send([route, headers.pack({**Reply.of(error).result, "id": request_id, **fields})])

    def _allocate(self, session: Session, size: int, now: float) -> Value:
        lease = self.pool.lease(size, None, now) if session.local and size >= SHARED else None
        return lease or Value(b"", size, [np.zeros(size, np.uint8)])
