"""From the sockets to the core: messages become requests."""

import logging
import secrets
import time
from collections.abc import Callable, Sequence

import numpy as np

from tensorbroker._errors import Error, Invalid, Unavailable, quote
from tensorbroker.config.options import Config
from tensorbroker.core.budget import Budget
from tensorbroker.core.change_log import Announce
from tensorbroker.core.engine import Engine
from tensorbroker.core.replay.placement import agreed_place
from tensorbroker.core.resource import Commons
from tensorbroker.protocol.operations import HELLO, INT, check_fields, list_of
from tensorbroker.protocol.server_session import Request, Route, Session
from tensorbroker.protocol.settings import text
from tensorbroker.server import stats
from tensorbroker.server.admin import Desk
from tensorbroker.server.responder import Courier, Send
from tensorbroker.server.sessions import Roster
from tensorbroker.shm.offload import HEAVY, Mover
from tensorbroker.shm.pool import SHARED, Pool
from tensorbroker.wire import header as headers
from tensorbroker.wire import multipart
from tensorbroker.wire.header import Header
from tensorbroker.wire.limits import CHUNK
from tensorbroker.wire.value import Frame, Value

log = logging.getLogger("tensorbroker")


class Dispatcher:
    def __init__(
        self, config: Config, pool: Pool, mover: Mover, send: Send, announce: Callable[[Announce], None], now: float
    ) -> None:
        self.config, self.pool = config, pool
        self.commons = Commons(config.limits, Budget(config.max_memory), self._allocate, time.time() - now)
        self.engine = Engine(self.commons)
        self.roster = Roster(self.engine, pool, config.lease)
        self.reporter = stats.Reporter(self.engine, self.roster, pool, now)
        self.epoch = secrets.token_hex(8)  # of this run
        self.courier = Courier(self.commons, self.roster, mover, send, announce)
        self.draining = False  # it finishes what it has begun, and clients take the rest to the next broker
        self._desk = Desk(self.engine, self.roster, pool, self.reporter, self.courier)
        self._mover = mover

    def receive(self, route: Route, head: bytes, frames: Sequence[Frame], now: float) -> None:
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
                self.courier.refuse(route, header, Unavailable("this connection must say hello first"), rejoin=True)
        except Error as error:
            self.courier.refuse(route, header, error)
        except Exception as error:
            log.exception("a message could not be handled")
            self.courier.refuse(route, header, Error(f"the broker failed: {quote(error)}"))
        self.courier.flush(now)

    def _hello(self, route: Route, hello: Header, now: float) -> None:
        check_fields(hello, HELLO)
        still_open = set(list_of(int, hello, "open"))
        for field in "client", "namespace", "name", "host", *(["relay"] if "relay" in hello else []):
            self.config.limits.check("name_length", len(text(field, hello[field])), f"characters in the {field}")
        known = self.roster.sessions.get(hello["client"])
        if known and hello["attempt"] <= known.attempt:
            raise Invalid("this hello was overtaken by a later one")
        place = agreed_place(hello, self.engine.namespaces.get(hello["namespace"]), self.roster.connected.values())
        session = self.roster.attach(route, hello, now)
        session.relay, session.shard = hello.get("relay"), place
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
        self.courier.tell(session, welcome, now)

    def _handle(self, session: Session, header: Header, frames: Sequence[Frame], now: float) -> None:
        if "confirm" in header:
            session.confirm(list_of(int, header, "confirm"))
            self.engine.decongest(session, now)
        if "release" in header or "retire" in header:
            self.roster.holdings[session].take_back(list_of(str, header, "release"), list_of(str, header, "retire"))
        if "loaded" in header:
            session.note_loads(header["loaded"], self.config.limits, now)
        match header["op"]:
            case "ping":
                self.courier.tell(session, {"op": "pong"}, now)
            case "note":
                pass
            case "prove":
                session.local = self.pool.is_proved_by(header.get("nonce"))
            case "gone":  # from its relay
                self.roster.detach(session, now)
            case "bye":
                self.courier.tell(session, {"op": "bye"}, now)
                self.roster.dismiss(session, now)
            case _:
                if type(header.get("id")) is not int:
                    check_fields(header, {"id": INT})
                self._handle_request(session, header, frames, now)

    def _handle_request(self, session: Session, header: Header, frames: Sequence[Frame], now: float) -> None:
        op, request_id = header["op"], header["id"]
        request = session.open.get(request_id)
        if op == "chunk":
            if request is not None and request.uploading and not request.again:
                self._take_chunk(request, frames, now)
        elif op == "more":
            self.courier.send_more(session, request_id, now)
        elif request is not None:
            if op == "cancel":
                self.engine.fail(request, Error("cancelled"), now)
            elif request.again:
                self._replace(request, header, frames, now)
        elif (reply := session.replies.get(request_id)) is not None:
            self.courier.reply(session, request_id, reply, now)
        elif op == "cancel":
            raise Error("cancelled")
        elif not self.draining:
            self._start(session, header, frames, now)

    def _start(self, session: Session, header: Header, frames: Sequence[Frame], now: float) -> None:
        limits = self.config.limits
        limits.check("parked_requests", len(session.open) + len(session.replies) + 1, "open requests of one client")
        request = self._parse(session, header, frames, now)
        if request.kind == "broker":
            self._desk.serve(request, now)
        else:
            self.engine.submit(request, now)

    def _parse(self, session: Session, header: Header, frames: Sequence[Frame], now: float) -> Request:
        request = session.parse(header, self.config.limits, now)
        if frames or header.get("values"):
            attach = self.roster.holdings[session].attach
            arrival = multipart.Arrival(header.get("values") or (), self.config.limits, attach)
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
        request.args, request.arrival = whole.args, whole.arrival
        request.size, request.values = whole.size, whole.values
        self.engine.uploaded(request, now)

    def _take_chunk(self, request: Request, frames: Sequence[Frame], now: float) -> None:
        assert request.arrival is not None
        try:
            request.arrival.add(frames)
        except Invalid as error:
            self.engine.fail(request, error, now)
            return
        largest = request.arrival.values[0]
        if largest.size >= max(HEAVY, request.size - CHUNK):
            self._mover.escort(largest, frames)
        if request.arrival.complete:
            request.values = request.arrival.unload(bytes)
            self.engine.uploaded(request, now)
        else:
            self.courier.pull(request, request.pulled, request.pulled + 1, now)

    def _allocate(self, session: Session, size: int, now: float) -> Value:
        lease = self.pool.lease(size, None, now) if session.local and size >= SHARED else None
        return lease or Value(b"", size, [np.zeros(size, np.uint8)])
