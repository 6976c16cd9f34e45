"""The broker's end of one client: its open requests, their order, and the replies that it has yet to confirm."""

import secrets
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tensorbroker._errors import Error, Invalid, quote
from tensorbroker.protocol.downloads import Downloads
from tensorbroker.protocol.meter import Meter
from tensorbroker.protocol.operations import OPERATIONS, Operation
from tensorbroker.protocol.settings import text
from tensorbroker.wire.header import Header
from tensorbroker.wire.limits import Limits
from tensorbroker.wire.multipart import Reassembler
from tensorbroker.wire.value import Value

Route = bytes | tuple[bytes, bytes]
"""A connection's routing id. For a client behind a relay, the relay's, and the frame by which it knows that client."""

REPLY_WINDOW = 64 << 20
"""A client with this many bytes of unconfirmed replies gets no more data until it confirms some."""

ABSENT = 0
"""The revision of a store's key that is not set."""


@dataclass(slots=True, eq=False)
class Request:
    session: "Session"
    id: int
    kind: str
    verb: str
    name: str
    operation: Operation
    args: Header
    deadline: float | None = None
    size: int = 0  # of its values
    values: Sequence[Value] | None = ()  # None until they have all arrived
    reassembler: Reassembler | None = None
    uploading: bool = False  # the broker has asked for its values
    pulled: int = 0  # how many chunks of them
    again: bool = False  # it has asked for the whole request anew
    dormant: bool = False  # its resource was removed under it, and it does not bring that back by itself
    reserved: int = 0  # bytes of the memory limit that are set aside for them
    waiting_bytes: int = 0  # bytes that it holds while it is parked


@dataclass(slots=True, eq=False)
class Reply:
    result: Header = field(default_factory=dict)
    values: Sequence[Value] = ()
    held: bool = False  # until the journal has written what it reveals
    common: bool = False  # many clients get its first value, so those of this host should map one copy

    @classmethod
    def of(cls, error: Error) -> "Reply":
        return cls({"error": type(error).__name__, "message": str(error)})

    @property
    def size(self) -> int:
        return sum(value.size + len(value.layout) for value in self.values) if self.values else 0


class Session:
    def __init__(self, client: str, patience: float, now: float) -> None:
        self.id = client
        self.patience = patience  # how long it may keep retrying a write
        self.namespace = self.name = self.host = ""  # until its first hello
        self.pid = 0
        self.key: str | None = None  # the public key that it connected with
        self.token = secrets.token_hex(8)  # tells a returning client whether its requests are remembered
        self.attempt = -1  # which of its connections is the current one
        self.route: Route | None = None
        self.local = False  # it has proved that it can map the broker's segments
        self.relay: str | None = None  # the host of the relay that it connected to, if any
        self.shard: tuple[int, int] | None = None  # this broker's place in the client's list of shards
        self.loaded: dict[str, list[int]] = {}  # the stamp that it last loaded of each weights, as far as it has said
        self.loaded_at: dict[str, float] = {}  # when it said so
        self.joined = self.heard = now
        self.worked = False  # it has used a resource
        self.items_in, self.items_out = Meter(now), Meter(now)  # of tables and queues
        self.first_write, self.longest_pause = now, 0.0  # of those items
        self.bytes_in, self.bytes_out = Meter(now), Meter(now)
        self.open: dict[int, Request] = {}
        self.replies: dict[int, Reply] = {}
        self.sent: set[int] = set()  # the replies that went out on the current connection
        self.downloads = Downloads()
        self._unconfirmed = 0
        self._streams: dict[tuple[str, str], deque[Request]] = {}

    @property
    def congested(self) -> bool:
        return self._unconfirmed >= REPLY_WINDOW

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
        kind, verb = header["op"].split(".")
        name = "" if kind in ("broker", "namespace") else text("the field 'name'", header.get("name"))
        limits.check("name_length", len(name), "characters in a name")
        timeout = header.get("timeout")
        deadline = None if timeout is None else now + timeout
        return Request(self, header["id"], kind, verb, name, operation, header, deadline)

    def note_loads(self, loaded: object, limits: Limits, now: float) -> None:
        for name, stamp in loaded.items() if isinstance(loaded, dict) else [(None, loaded)]:
            match name, stamp:
                case str(), [int(), int()]:
                    limits.check("name_length", len(name), "characters in a name")
                case _:
                    raise Invalid(f"the field 'loaded' must map names to stamps, not {quote(loaded)}")
            if self.loaded.get(name) != stamp and (name in self.loaded or len(self.loaded) < limits.resources):
                self.loaded[name], self.loaded_at[name] = list(stamp), now

    def admit(self, request: Request) -> bool:
        """Opens a request. False if it must wait for earlier ones: `close` hands it on in its turn."""
        self.open[request.id] = request
        if not request.operation.ordered:
            return True
        stream = self._streams.setdefault((request.kind, request.name), deque())
        stream.append(request)
        return len(stream) == 1

    def close(self, request: Request, reply: Reply) -> Request | None:
        """Keeps a request's reply until it is confirmed. Returns the request whose turn has now come, if any."""
        del self.open[request.id]
        self.remember(request.id, reply)
        if not request.operation.ordered:
            return None
        stream = self._streams[request.kind, request.name]
        was_first = stream[0] is request
        stream.remove(request)
        if not stream:
            del self._streams[request.kind, request.name]
        return stream[0] if stream and was_first else None

    def stream_of(self, request: Request) -> list[Request]:
        """The open requests that this one takes its turn among, in order."""
        return list(self._streams[request.kind, request.name]) if request.operation.ordered else [request]

    def remember(self, request_id: int, reply: Reply) -> None:
        self.replies[request_id] = reply
        self._unconfirmed += reply.size

    def confirm(self, ids: Iterable[int]) -> None:
        for request_id in ids:
            if (reply := self.replies.pop(request_id, None)) is not None:
                self._unconfirmed -= reply.size
                self.sent.discard(request_id)
                self.downloads.pop(request_id, None)

    def interrupt(self) -> list[Request]:
        """Drops the open requests, none of which was applied. The client sends them again, in order, if it returns."""
        dropped = list(self.open.values())
        self.open.clear()
        self._streams.clear()
        self.sent.clear()
        self.downloads.clear()
        return dropped

    def shed(self) -> None:
        """Drops the replies that carry values. Their requests were reads, which can be served afresh."""
        self.confirm([request_id for request_id, reply in self.replies.items() if reply.values])
