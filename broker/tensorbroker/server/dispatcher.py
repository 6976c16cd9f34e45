"""From the sockets to the core: messages become requests."""

import secrets
import time
from collections.abc import Sequence

import numpy as np

from tensorbroker._errors import Error, Invalid, Unauthorized, Unavailable, quote
from tensorbroker.config.options import Config
from tensorbroker.core.budget import Budget
from tensorbroker.core.engine import Engine, fault
from tensorbroker.core.resource import Context
from tensorbroker.protocol import REPLY_WINDOW, Request, RequestState, Route, Session, list_of, revisions, text
from tensorbroker.protocol.operations import HELLO, INT, OPERATIONS, check_fields
from tensorbroker.protocol.rights import Key, Rights
from tensorbroker.server.admin import Admin
from tensorbroker.server.permissions import require_permitted, require_resumable
from tensorbroker.server.responder import Announcer, Responder, Send
from tensorbroker.server.sessions import Sessions
from tensorbroker.server.stats import Reporter
from tensorbroker.shm.counters import Counters
from tensorbroker.shm.offload import HEAVY, Offloader
from tensorbroker.shm.pool import Pool
from tensorbroker.wire import CHUNK, SHARED, Frame, Header, Value, header as headers, multipart

_LARGEST_LOAN = 128 << 20  # The loop would stall while it supplied the pages of a larger segment for a reply.


class Dispatcher:
    """A broker without its sockets: the engine, the sessions and the responder."""

    def __init__(
        self, config: Config, pool: Pool, offloader: Offloader, send: Send, announce: Announcer, now: float
    ) -> None:
        self.config, self.pool = config, pool
        budget = Budget(config.max_memory, journal=config.data_dir is not None)
        self.context = Context(config.limits, budget, self._allocate, time.time() - now, counters=Counters(pool.folder))
        self.context.patch, self.context.quotas = offloader.patch, config.quotas
        self.engine = Engine(self.context)
        self.sessions = Sessions(self.engine, pool, config.lease)
        self.connected = self.sessions.connected
        self.reporter = Reporter(self.engine, self.sessions, pool, now)
        self.epoch = secrets.token_hex(8)  # This tells one run of the broker from the next.
        self.responder = Responder(self.context, self.sessions, offloader, send, announce)
        self.draining = False  # The broker only finishes what it has begun. Clients take the rest to the next one.
        self.admin = Admin(self.engine, self.sessions, self.reporter, self.responder)
        self._offloader = offloader

    def receive(self, route: Route, head: bytes, frames: Sequence[Frame], now: float, key: Key | None = None) -> None:
        header: Header = {}
        try:
            if len(head) > self.config.limits.header_bytes:
                self.config.limits.check("header_bytes", len(head), "bytes in one header")
            header = headers.unpack(head)
            if type(op := header.get("op")) is not str:
                raise Invalid(f"the field 'op' must be str, not {quote(op)}")
            if op == "hello":
                self._hello(route, header, self.connected[route].key if route in self.connected else key, now)
            elif session := self.sessions.heard_from(route, now):
                session.bytes_in.add(len(head) + sum(map(len, frames)) if frames else len(head), now)
                self._take_news(session, header, now)
                request_id = header.get("id")
                is_known = type(request_id) is not int or request_id in session.open or request_id in session.replies
                if is_known or op not in OPERATIONS or self.draining:
                    self._handle(session, header, frames, now)
                else:
                    self._start(session, header, frames, now)
            else:
                self.responder.refuse(route, header, Unavailable("this connection must say hello first"), rejoin=True)
        except Error as error:
            self.responder.refuse(route, header, error)
        except Exception as error:
            self.responder.refuse(route, header, fault(error, "a message could not be handled"))
        self.responder.flush(now)

    def closed(self, route: Route, now: float) -> None:
        self.sessions.detach(self.connected[route], now)

    def turn_away(self, route: Route, error: Error) -> None:
        if (session := self.connected.get(route)) and isinstance(error, Unauthorized):
            self.sessions.dismiss(session, time.monotonic(), "revoked")
        elif session:
            self.sessions.detach(session, time.monotonic(), "reconnected")
        self.responder.refuse(route, {}, error, rejoin=True)

    def _hello(self, route: Route, hello: Header, key: Key | None, now: float) -> None:
        """A key is welcome in any namespace, if only to ask about the broker, as the commands do from "default"."""
        check_fields(hello, HELLO)
        still_open = set(list_of(int, hello, "open"))
        for field in "client", "namespace", "name", "host", *(["relay"] if "relay" in hello else []):
            self.config.limits.check("name_length", len(text(field, hello[field])), f"characters in the {field}")
        rights, namespace = Rights.of(key, hello), hello["namespace"]
        if known := self.sessions.by_id.get(hello["client"]):
            require_resumable(known, rights, namespace)
            if hello["attempt"] <= known.attempt:
                raise Invalid("this hello was overtaken by a later one")
        place = self.sessions.agreed_place(hello) if rights.may_see(namespace) else None
        session = self.sessions.attach(route, hello, now)
        session.authorize(key, rights)
        session.relay, session.wire_revision = hello.get("relay"), hello.get("revision") or 1
        session.shard = place if session.may_write else None  # Others would be held to it.
        if not session.may_write:
            self.engine.forget(session, now)  # It may hold queue items, from before its key lost its rights.
        if not session.may_read:
            session.loaded.clear()
        tick, since, removals = self.context.new_origin(now), hello.get("since"), self.context.removals
        session.welcomed, session.since = session.welcomed or tick, session.since or since
        session.confirm(session.replies.keys() - still_open)
        welcome = {
            "op": "welcome",
            "revision": revisions.REVISION,
            "epoch": self.epoch,
            "session": session.token,
            "lease": self.config.lease,
            "limits": self.reporter.limits,
            "pub": self.config.pub.port,
            "shm": self.pool.path if session.may_write else None,  # A store's shared buffer could be written to.
            "tick": tick if session.may_read else since,
            "missed": removals.missed(namespace, since, tick) if since is not None and session.may_read else [],
            "confined": rights.is_scoped,
            "outside": not session.may_read,
        }
        self.responder.tell(session, welcome, now)

    def _take_news(self, session: Session, header: Header, now: float) -> None:
        """Takes what may ride on any message."""
        if header.get("confirm") not in (None, []):
            was_congested = session.unconfirmed >= REPLY_WINDOW
            session.confirm(list_of(int, header, "confirm"))
            if was_congested:
                self.engine.decongest(session, now)
        if "release" in header or "retire" in header:
            self.sessions.loans[session].take_back(list_of(str, header, "release"), list_of(str, header, "retire"))
        if "loaded" in header and session.may_read:
            session.note_loads(header["loaded"], self.config.limits, now)

    def _handle(self, session: Session, header: Header, frames: Sequence[Frame], now: float) -> None:
        """Handles any message but a new request, which is the usual one."""
        match header["op"]:
            case "ping":
                self.responder.tell(session, {"op": "pong"}, now)
            case "note":
                pass
            case "prove":
                session.local = session.may_write and self.pool.is_proved_by(header.get("nonce"))
            case "gone":  # The client's relay sends this.
                self.sessions.detach(session, now)
            case "bye":
                session.crash = header["error"] if type(header.get("error")) is str else None
                self.responder.tell(session, {"op": "bye"}, now)
                self.sessions.dismiss(session, now)
            case _:
                if type(header.get("id")) is not int:
                    check_fields(header, {"id": INT})
                self._handle_request(session, header, frames, now)

    def _handle_request(self, session: Session, header: Header, frames: Sequence[Frame], now: float) -> None:
        op, request_id = header["op"], header["id"]
        if op == "more":
            self.responder.send_more(session, request_id, now)
        elif (request := session.open.get(request_id)) is not None:
            try:
                if op == "cancel":
                    self.engine.fail(request, Error("cancelled"), now)
                elif op == "waiting":
                    request.args["waiting"] = bool(header.get("waiting"))
                    self.engine.reconsider(request, now)
                elif op == "chunk" and request.state is RequestState.UPLOADING:
                    self._take_chunk(request, frames, now)
                elif op != "chunk" and request.state is RequestState.RESENDING:
                    self._replace(request, header, frames, now)
            except Error as error:
                self.engine.fail(request, error, now)
        elif op in ("chunk", "waiting"):
            return  # The request has been answered or dropped.
        elif (reply := session.replies.get(request_id)) is not None and not reply.is_partial:
            self.responder.reply(session, request_id, reply, now)
        elif op == "cancel":
            raise Error("cancelled")
        elif not self.draining:
            self._start(session, header, frames, now)

    def _start(self, session: Session, header: Header, frames: Sequence[Frame], now: float) -> None:
        limits = self.config.limits
        if len(session.open) + len(session.replies) >= limits.parked_requests:
            count = len({*session.open, *session.replies, header["id"]})  # One that is applied in part is in both.
            limits.check("parked_requests", count, "open requests of one client")
        request = self._parse(session, header, frames, now)
        if not request.operation.background:
            self.sessions.unhurried = 0
        if request.kind == "broker":
            require_permitted(request)
            self.admin.serve(request, now)
        else:
            if not session.may_write:
                require_permitted(request)
            self.engine.submit(request, now, self.responder.flush)

    def _parse(self, session: Session, header: Header, frames: Sequence[Frame], now: float) -> Request:
        request = session.parse(header, self.config.limits, now)
        if frames or header.get("values"):
            attach = self.sessions.loans[session].attach
            reassembler = multipart.Reassembler(header.get("values") or (), self.config.limits, attach)
            reassembler.add(frames)
            if not reassembler.complete and (frames or not header.get("deferred")):
                expected, got = reassembler.expected, sum(map(len, frames))
                raise Invalid(f"the values declare {expected:,} bytes, but {len(frames)} frames hold {got:,}")
            request.reassembler, request.size = reassembler, reassembler.expected
            request.values = reassembler.finish(bytes) if reassembler.complete else None
        return request

    def _replace(self, request: Request, header: Header, frames: Sequence[Frame], now: float) -> None:
        """Takes a request that was asked for again. It keeps its place among its client's writes."""
        whole = self._parse(request.session, {**header, "op": request.args["op"], "whole": True}, frames, now)
        request.args, request.reassembler = whole.args, whole.reassembler
        request.size, request.values = whole.size, whole.values
        self.engine.uploaded(request, now)

    def _take_chunk(self, request: Request, frames: Sequence[Frame], now: float) -> None:
        assert request.reassembler is not None
        request.reassembler.add(frames)
        largest = request.reassembler.values[0]
        if largest.size >= max(HEAVY, request.size - CHUNK):
            self._offloader.free_off_loop(largest, frames)
        if request.reassembler.complete:
            request.values = request.reassembler.finish(bytes)
            self.engine.uploaded(request, now)
        else:
            self.responder.pull(request, request.pulled, request.pulled + 1, now)

    def _allocate(self, session: Session, size: int, now: float) -> Value:
        loan = self.pool.borrow(size, None, now) if session.local and SHARED <= size <= _LARGEST_LOAN else None
        return loan or Value(b"", size, [np.zeros(size, np.uint8)])
