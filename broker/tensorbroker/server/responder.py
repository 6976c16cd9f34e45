"""From the core to the sockets: effects become messages."""

import functools
import time
from collections.abc import Callable, Sequence

from tensorbroker._errors import Error
from tensorbroker.core.effects import Announce, Answer, Removed, Upload
from tensorbroker.core.resource import Context
from tensorbroker.protocol import CHUNKS_IN_FLIGHT, Reply, Request, Route, Session, revisions
from tensorbroker.server.permissions import log_ending
from tensorbroker.server.sessions import Sessions
from tensorbroker.shm.offload import Offloader
from tensorbroker.wire import Frame, Header, Value, header as headers

Send = Callable[[Route, Sequence[Frame]], bool]
"""Sends a header and its frames. It returns False if that peer is gone, or has stopped reading."""
Announcer = Callable[[Announce], None]

_INLINE_SINCE = revisions.ADDED[revisions.INLINE]
_AT_ONCE = 256  # One flush sends at most so many effects. The next turn of the loop goes on with the rest.


class Responder:
    """Sends replies. It keeps bare acknowledgements until the turn ends, since they may ride on a reply with data."""

    def __init__(
        self, context: Context, sessions: Sessions, offloader: Offloader, send: Send, announce: Announcer
    ) -> None:
        self._context, self._sessions, self._offloader = context, sessions, offloader
        self._send, self._announce = send, announce
        self._acknowledgements: dict[Session, list[int]] = {}
        self._awaited = False

    @property
    def busy(self) -> bool:
        return bool(self._context.change_log.effects)

    @property
    def owes(self) -> bool:
        """Whether anything is unsent but acknowledgements for which, as a rule, nobody waits."""
        return self._awaited or bool(self._context.change_log.effects)

    def flush(self, now: float) -> None:
        effects, left = self._context.change_log.effects, _AT_ONCE
        while effects and left:
            left -= 1
            effect = effects.popleft()
            if isinstance(effect, Answer):
                request, reply = effect
                if request.operation.logged_as:
                    log_ending(request, reply)
                self.reply(request.session, request.id, reply, now)
                self._awaited |= not (reply.result or request.operation.moot_if_absent)
            elif isinstance(effect, Upload) and effect.again:
                self.tell(effect.request.session, {"op": "again", "id": effect.request.id}, now)
            elif isinstance(effect, Upload):
                self.pull(effect.request, 0, CHUNKS_IN_FLIGHT, now)
            elif isinstance(effect, Removed):
                (namespace, kind, name), tick = effect
                for session in list(self._sessions.connected.values()):
                    if session.namespace == namespace and session.may_read:
                        self.tell(session, {"op": "removed", "kind": kind, "name": name, "tick": tick}, now)
            else:
                self._announce(effect)

    def end_turn(self, now: float) -> None:
        self.flush(now)
        self._awaited = False
        while self._acknowledgements:
            session, (*earlier, last) = self._acknowledgements.popitem()
            self.tell(session, {"id": last, "done": earlier} if earlier else {"id": last}, now)

    def finish(self) -> None:
        """Sends all that is owed, as the broker stops."""
        self.end_turn(time.monotonic())
        while self.busy:
            self.end_turn(time.monotonic())

    def tell(self, session: Session, header: Header, now: float, frames: Sequence[Frame] = ()) -> None:
        if self._acknowledgements and (done := self._acknowledgements.pop(session, None)):
            if "values" in header:
                header = {**header, "done": done}
            else:  # A relay may replace any other kind of message, so the acknowledgements go by themselves.
                self.tell(session, {"id": done.pop(), "done": done}, now)
        if session.route is not None:
            head = headers.pack(header)
            session.bytes_out.add(len(head) + sum(map(len, frames)) if frames else len(head), now)
            if not self._send(session.route, [head, *frames]):
                self._sessions.detach(session, now)

    def reply(self, session: Session, request_id: int, reply: Reply, now: float, *, moved: bool = False) -> None:
        """Sends a reply once on each connection, if it is still owed."""
        owed = session.replies.get(request_id) is reply and request_id not in session.sent
        if session.route is None or reply.held or not owed:
            return
        if reply.common and session.local and not moved:
            resume = functools.partial(self._moved, session, request_id, reply)
            if self._offloader.move(reply.values[0], now, resume):
                return
        session.sent.add(request_id)
        if not (reply.result or reply.values):
            self._acknowledgements.setdefault(session, []).append(request_id)
            return
        header = {**reply.result, "id": request_id}
        if not reply.values:
            self.tell(session, header, now)
            return
        lend = self._sessions.loans[session].lend if session.local else _never
        inline = session.wire_revision >= _INLINE_SINCE and not reply.common
        for message, frames in session.downloads.start(header, reply.values, lend, inline):
            self.tell(session, message, now, frames)

    def _moved(self, session: Session, request_id: int, reply: Reply) -> None:
        self.reply(session, request_id, reply, time.monotonic(), moved=True)

    def send_more(self, session: Session, request_id: int, now: float) -> None:
        for header, frames in session.downloads.more(request_id):
            self.tell(session, header, now, frames)

    def pull(self, request: Request, start: int, stop: int, now: float) -> None:
        request.pulled = stop
        self.tell(request.session, {"op": "pull", "id": request.id, "start": start, "stop": stop}, now)

    def refuse(self, route: Route, header: Header, error: Error, *, rejoin: bool = False) -> None:
        """Answers a message that never became a request. `rejoin` says that its connection has no session."""
        self._send(route, [refusal(header, error, rejoin=rejoin)])


def _never(value: Value) -> bool:
    return False


def refusal(header: Header, error: Error, *, rejoin: bool = False) -> bytes:
    answer = {**Reply.of(error).result, "id": header.get("id") if type(header.get("id")) is int else None}
    return headers.pack({**answer, "op": "rejoin"} if rejoin else answer)
