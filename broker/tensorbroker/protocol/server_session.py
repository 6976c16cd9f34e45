"""The broker's end of one client: its open requests, their order, and the replies that it has yet to confirm.

Every change of a request's state is a row of `TRANSITIONS`.
"""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

from tensorbroker._errors import Error, Invalid, quote
from tensorbroker.protocol.downloads import Downloads
from tensorbroker.protocol.meter import Meter
from tensorbroker.protocol.operations import KINDS, OPERATIONS, Operation
from tensorbroker.protocol.rights import Key, Rights
from tensorbroker.protocol.settings import text
from tensorbroker.wire import CHUNK, Header, Limits, Reassembler, Value

Route = bytes | tuple[bytes, bytes]
"""A connection's routing id. Behind a relay it is the relay's id, and the frame that names the client there."""

REPLY_WINDOW = 64 << 20
"""A client with this many bytes of unconfirmed replies gets no more data until it confirms some."""

ABSENT = 0  # The revision of a store's key that is not set.

_PARTS = {op: op.split(".") for op in OPERATIONS}


class RequestState(StrEnum):
    PENDING = auto()  # It is running, parked, or behind its client's earlier writes.
    DORMANT = auto()  # It is pending too, but its resource was removed, and it must not create that again by itself.
    UPLOADING = auto()  # The broker has asked for its values.
    RESENDING = auto()  # The broker has asked for the whole request again.
    WORKING = auto()  # Its reply is being made, a step in each turn of the loop.
    CLOSED = auto()  # It was answered, or dropped with its connection.


class RequestEvent(StrEnum):
    PULL = auto()  # Its resource could serve it, but its values have not been sent.
    ASK_AGAIN = auto()  # It refers to an image that its table does not hold.
    ARRIVE = auto()  # All that the broker asked for has arrived.
    WORK = auto()  # It would hold up the loop if it were served at once.
    ORPHAN = auto()  # Its resource was removed before it was answered.
    WAKE = auto()  # A later request has named the removed resource.
    CLOSE = auto()


PENDING, DORMANT, UPLOADING, RESENDING, WORKING, CLOSED = RequestState
PULL, ASK_AGAIN, ARRIVE, WORK, ORPHAN, WAKE, CLOSE = RequestEvent

TRANSITIONS = {
    PENDING: {PULL: UPLOADING, ASK_AGAIN: RESENDING, WORK: WORKING, ORPHAN: DORMANT, CLOSE: CLOSED},
    DORMANT: {WORK: WORKING, ORPHAN: DORMANT, WAKE: PENDING, CLOSE: CLOSED},
    UPLOADING: {ARRIVE: PENDING, CLOSE: CLOSED},
    RESENDING: {ARRIVE: PENDING, CLOSE: CLOSED},
    WORKING: {ORPHAN: DORMANT, CLOSE: CLOSED},
    CLOSED: {},
}

WAITING = frozenset({PENDING, DORMANT})
"""The states in which a request waits for its resource, and can time out. In the other open ones, it is under way."""


@dataclass(slots=True, eq=False)
class Request:
    """One request, from its arrival until it is answered. The loop's thread owns it."""

    session: "Session"
    id: int
    kind: str
    verb: str
    name: str
    operation: Operation
    args: Header
    deadline: float | None = None
    state: RequestState = RequestState.PENDING
    size: int = 0  # Its values take so many bytes in frames.
    values: Sequence[Value] | None = ()  # This is None until they have all arrived.
    reassembler: Reassembler | None = None
    pulled: int = 0  # The broker has asked for so many chunks of its values.
    reserved: int = 0  # So many bytes of the memory limit are set aside for its values.
    waiting_bytes: int = 0  # It holds so many bytes of the engine's waiting room.
    applied: int = 0  # So many of its items are in, if it is a write that is applied as room comes free.
    plan: Any = None  # Its resource keeps here what it has worked out, from one try to the next.

    @property
    def line(self) -> tuple[str, str, bool]:
        """A client's ordered requests take turns in one line. Those `apart` never wait behind a rate limiter."""
        return self.kind, self.name, bool(self.args.get("apart"))

    def advance(self, event: RequestEvent) -> None:
        try:
            self.state = TRANSITIONS[self.state][event]
        except KeyError:
            raise RuntimeError(f"a request that is {self.state} cannot take the event {event}") from None


@dataclass(slots=True, eq=False)
class Reply:
    result: Header = field(default_factory=dict)
    values: Sequence[Value] = ()
    held: bool = False  # The journal has yet to write what this reply reveals.
    common: bool = False  # Many clients get its first value, so those of this host should map one copy.
    size: int = 0  # Its session counts it for so many bytes.
    written: tuple[str, str] | None = None  # It answers a write to this kind and name, so a backup keeps it.

    @classmethod
    def of(cls, error: Error) -> "Reply":
        return cls({"error": type(error).__name__, "message": str(error)})

    @property
    def is_partial(self) -> bool:
        """Whether it only says how far its request has come. Such a reply is kept, and never sent."""
        return "partial" in self.result


class Session:
    """All that the broker knows of one client, across its connections. The loop's thread owns it."""

    def __init__(self, client: str, patience: float, now: float) -> None:
        self.id = client
        self.patience = patience  # The client may keep retrying a write for so many seconds.
        self.namespace = self.name = self.host = ""  # Its first hello sets these.
        self.pid, self.wire_revision = 0, 1
        self.key: Key | None = None  # It connected with this key, or its relay did.
        self.rights = Rights()  # Each hello sets these, and the two flags that follow from them for its own namespace.
        self.may_read = self.may_write = True
        self.token = secrets.token_hex(8)  # This tells a returning client whether its requests are remembered.
        self.attempt = -1  # This numbers its current connection.
        self.route: Route | None = None
        self.local = False  # It has proved that it can map the broker's segments.
        self.relay: str | None = None  # It connected through a relay on this host.
        self.shard: tuple[int, int] | None = None  # This broker has this place in the client's list of shards.
        self.loaded: dict[str, list[int]] = {}  # It last reported loading these stamps, by the name of the weights.
        self.loaded_at: dict[str, float] = {}
        self.joined = self.heard = now
        self.burst = 0  # So many of its messages in a row have closely followed another.
        self.dismissed = False  # It has said goodbye, or can no longer come back.
        self.crash: str | None = None  # Its goodbye named this type of exception.
        self.worked = False  # It has used a resource.
        self.items_in, self.items_out = Meter(now), Meter(now)  # These count the items of tables and queues.
        self.first_write, self.longest_pause = now, 0.0  # These time its writes of such items.
        self.bytes_in, self.bytes_out = Meter(now), Meter(now)
        self.since: int | None = None  # The first tick that its hellos named, perhaps one of an earlier run.
        self.welcomed = 0  # Its first connection to this broker began at this tick.
        self.used: set[tuple[str, str]] = set()  # These resources, by kind and name, may hold something for it.
        self.open: dict[int, Request] = {}
        self.replies: dict[int, Reply] = {}
        self.sent: set[int] = set()  # These replies went out on the current connection.
        self.downloads = Downloads()
        self.unconfirmed = 0  # Its replies hold so many bytes.
        self._sequences: dict[tuple[str, str, bool], list[Request]] = {}

    @property
    def congested(self) -> bool:
        return self.unconfirmed >= REPLY_WINDOW

    @property
    def key_name(self) -> str | None:
        return self.rights.name

    def may_see(self, namespace: str) -> bool:
        return self.rights.may_see(namespace)

    def authorize(self, key: Key | None, rights: Rights) -> None:
        if rights != self.rights:
            self.shed()  # A reply may hold values of a namespace that the new keys do not cover.
        self.key, self.rights = key, rights
        self.may_read, self.may_write = rights.may_see(self.namespace), rights.may_write(self.namespace)

    def produce(self, items: int, now: float) -> None:
        if self.items_in.last is None:
            self.first_write = now
        else:
            self.longest_pause = max(self.longest_pause, now - self.items_in.last)
        self.items_in.add(items, now)

    def parse(self, header: Header, limits: Limits, now: float) -> Request:
        operation = OPERATIONS.get(header["op"])
        if operation is None:
            raise Invalid(f"there is no operation {quote(header['op'])}")
        operation.check(header)
        kind, verb = _PARTS[header["op"]]
        name: Any = header.get("name") if kind in KINDS else ""
        if kind in KINDS and not (type(name) is str and 0 < len(name) <= limits.name_length):
            limits.check("name_length", len(text("the field 'name'", name)), "characters in a name")
        timeout = header.get("timeout")
        deadline = None if timeout is None else now + timeout
        request = Request(self, header["id"], kind, verb, name, operation, header, deadline)
        if request.id in self.replies:
            request.applied = self.replies[request.id].result["partial"]
        return request

    def note_loads(self, loaded: object, limits: Limits, now: float) -> None:
        entries = loaded.items() if isinstance(loaded, dict) else [(None, None)]  # The match refuses the latter.
        for name, stamp in entries:
            match name, stamp:
                case str(), [int(), int()]:
                    limits.check("name_length", len(name), "characters in a name")
                case _:
                    raise Invalid(f"the field 'loaded' must map names to stamps, not {quote(loaded)}")
            if self.loaded.get(name) != stamp and (name in self.loaded or len(self.loaded) < limits.resources):
                self.loaded[name], self.loaded_at[name] = list(stamp), now

    def admit(self, request: Request) -> bool:
        """Opens a request. Returns False if it must wait for earlier ones, and `close` then returns it in its turn."""
        self.open[request.id] = request
        if not request.operation.ordered:
            return True
        sequence = self._sequences.setdefault(request.line, [])
        sequence.append(request)
        return len(sequence) == 1

    def close(self, request: Request, reply: Reply) -> Request | None:
        """Keeps a request's reply until it is confirmed. Returns the request whose turn has now come, if any."""
        del self.open[request.id]
        self.remember(request.id, reply)
        if request.operation.write:
            reply.written = request.kind, request.name
        if not request.operation.ordered:
            return None
        sequence = self._sequences[request.line]
        was_first = sequence[0] is request
        sequence.remove(request)
        if not sequence:
            del self._sequences[request.line]
        return sequence[0] if sequence and was_first else None

    def sequence_of(self, request: Request) -> list[Request]:
        """The open requests that this one takes its turn among, in order."""
        return list(self._sequences[request.line]) if request.operation.ordered else [request]

    def note_progress(self, request: Request) -> Reply:
        self.replies[request.id] = reply = Reply({"partial": request.applied}, written=(request.kind, request.name))
        return reply

    def remember(self, request_id: int, reply: Reply) -> None:
        self.replies[request_id], size = reply, 0
        for value in reply.values:
            size += value.size + len(value.layout)
        if size > CHUNK and "stream" in reply.result:  # Its client makes other reads before it has taken all of this.
            size = CHUNK
        reply.size = size
        self.unconfirmed += size

    def confirm(self, ids: Iterable[int]) -> None:
        for request_id in ids:
            if (reply := self.replies.pop(request_id, None)) is not None:
                self.unconfirmed -= reply.size
                self.sent.discard(request_id)
                self.downloads.pop(request_id, None)

    def interrupt(self) -> list[Request]:
        """Drops the open requests, none of which was applied. The client sends them again, in order, if it returns."""
        dropped = list(self.open.values())
        self.open.clear()
        self._sequences.clear()
        self.sent.clear()
        self.downloads.clear()
        return dropped

    def shed(self) -> None:
        """Drops the replies that carry values. Their requests were reads, which can be served afresh."""
        self.confirm([request_id for request_id, reply in self.replies.items() if reply.values])
