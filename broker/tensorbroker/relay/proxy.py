"""Passes messages between a relay's clients and the broker, and answers for shared memory and weights on the way.

The relay names each client's key in its hello, and the broker holds the client to that key as well as to the relay's.
"""

import functools
import itertools
import socket
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorbroker._errors import Error, Unauthorized, Unavailable, fresh, log, quote
from tensorbroker.config.options import Config
from tensorbroker.net.transport import VIA
from tensorbroker.protocol import Meter, Reply, Route, WeightsVersion, list_of, needs_data, only_of, revisions
from tensorbroker.protocol.downloads import Downloads, Message
from tensorbroker.protocol.operations import INT, OPERATIONS, TEXT, check_fields
from tensorbroker.protocol.rights import Key, Rights
from tensorbroker.relay.uplink import LINGER, Uplink
from tensorbroker.relay.weights_cache import WeightsCache
from tensorbroker.server.responder import Send, refusal
from tensorbroker.shm.offload import Offloader
from tensorbroker.shm.pool import Loans, Pool
from tensorbroker.wire import Frame, Header, header as headers

_GONE = headers.pack({"op": "gone"})
_UNHURRIED = "replay.insert", "note", "ping"
_SLOW = 5 * LINGER
_LARGEST_BUNDLED = 32 << 10


@dataclass(eq=False)
class Downstream:
    """One connection of a client."""

    route: Route
    via: bytes
    hello: Header
    loans: Loans
    heard: float
    key: Key | None
    rights: Rights  # These leave out the relay's own key, which only the broker knows the rights of.
    is_unconfined: bool  # Its key is scoped, and the broker has yet to say that it will hold the client to that.
    local: bool = False  # The client has proved that it can map the relay's segments.
    is_slow: bool = False  # Its last message came so long after the one before that lingering costs it little.
    fetches: dict[int, Header] = field(default_factory=dict)  # The broker has yet to answer these.
    downloads: Downloads = field(default_factory=Downloads)


class Proxy:
    """The clients, by their route here and by the frame that names them upstream. The relay's loop owns it."""

    def __init__(
        self, config: Config, pool: Pool, offloader: Offloader, cache: WeightsCache, uplink: Uplink, send: Send
    ) -> None:
        self.connected: OrderedDict[Route, Downstream] = OrderedDict()  # The longest silent comes first.
        self.bytes_up, self.bytes_down = Meter(time.monotonic()), Meter(time.monotonic())
        self._uplink = uplink
        self._config, self._pool, self._offloader, self._cache, self._send = config, pool, offloader, cache, send
        self._by_via: dict[bytes, Downstream] = {}
        self._numbers = itertools.count()

    def receive(self, route: Route, head: bytes, frames: Sequence[Frame], now: float, key: Key | None = None) -> None:
        header: Header = {}
        try:
            self._cache.limits.check("header_bytes", len(head), "bytes in one header")
            header = headers.unpack(head)
            if header.get("op") == "hello":
                self._admit(route, header, self.connected[route].key if route in self.connected else key, now)
            elif (client := self.connected.get(route)) is None:
                self.turn_away(route, Unavailable("this connection must say hello first"))
            elif client.is_unconfined and header.get("op") != "gone":
                raise Unavailable("this connection must wait for its welcome")
            else:
                client.is_slow, client.heard = now - client.heard > _SLOW, now
                self.connected.move_to_end(route)
                self._pass_up(client, header, head, frames, now)
        except Error as error:
            self._send(route, [refusal(header, error)])
        except Exception as error:
            log.exception("a message could not be handled")
            self._send(route, [refusal(header, Error(f"the relay failed: {quote(error)}"))])

    def from_broker(self, via: bytes, head: bytes, frames: Sequence[Frame], now: float) -> None:
        if (client := self._by_via.get(via)) is None:
            return
        self.bytes_down.add(len(head) + sum(map(len, frames)), now)
        header = headers.unpack(head)
        op = header.get("op")
        if op == "welcome":
            if client.is_unconfined and not header.get("confined"):
                self._refuse_unconfined(client)
                return
            client.is_unconfined = False
            self._uplink.lease = header["lease"]
            self._uplink.bundles = revisions.BUNDLES not in revisions.lacking(header)
            self._cache.begin(header)
            for kind, name, _ in header.get("missed", ()):
                self._cache.forget(client.hello["namespace"], kind, name)
            own = {"pub": self._config.pub.port, "shm": self._pool.path, "relay": revisions.relayed(header)}
            head = headers.pack(header | own)
        elif op == "removed":
            self._cache.forget(client.hello["namespace"], header["kind"], header["name"])
        elif not op and (fetch := client.fetches.pop(header["id"], None)) and needs_data(header.get("stamp"), fetch):
            name, answer = (client.hello["namespace"], fetch["name"]), functools.partial(self._answer, client, fetch)
            self._cache.obtain(name, header, only_of(fetch), answer)
            return
        if not self._send(client.route, [head, *frames]) or op in ("bye", "rejoin"):
            self.drop(client)
        if op == "rejoin" and header["error"] == "Unauthorized":
            self._uplink.reconnect()  # This relay's key was revoked, as the next handshake will say.

    def closed(self, route: Route, now: float) -> None:
        if route in self.connected:
            self.drop(self.connected[route])

    def drop(self, client: Downstream) -> None:
        if self._by_via.pop(client.via, None):
            del self.connected[client.route]
            client.loans.abandon()
            client.downloads.clear()
            self._uplink.send([client.via, _GONE], client.heard)

    def turn_away(self, route: Route, error: Error) -> None:
        """The client connects again, and sends its open requests once more."""
        self.closed(route, time.monotonic())
        self._send(route, [refusal({}, error, rejoin=True)])

    def turn_all_away(self) -> None:
        for route in list(self.connected):
            self.turn_away(route, Unavailable("the relay has lost its broker"))

    def expire(self, now: float) -> None:
        while self.connected and (client := next(iter(self.connected.values()))).heard + self._uplink.lease < now:
            self.drop(client)

    def _refuse_unconfined(self, client: Downstream) -> None:
        """An older broker has ignored the keys in the hello, and would give the client all the rights of the relay."""
        self.drop(client)
        why = f"the broker is too old to hold a client to the scoped key {quote(client.rights.name)}"
        self._send(client.route, [refusal({}, Unauthorized(f"{why}; upgrade tensorbroker where it runs"))])

    def _admit(self, route: Route, hello: Header, key: Key | None, now: float) -> None:
        self.closed(route, now)
        if self._uplink.refusal is not None:
            raise fresh(self._uplink.refusal)
        self._config.limits.check("clients", len(self.connected) + 1, "clients of one relay")
        rights, via = Rights.of(key, hello), VIA + next(self._numbers).to_bytes(6)
        client = Downstream(route, via, hello, Loans(self._pool), now, key, rights, is_unconfined=rights.is_scoped)
        self.connected[route] = self._by_via[via] = client
        passed_on = {"relay": socket.gethostname() or "unknown", **hello, "keys": rights.as_listed()}
        self._forward(client, headers.pack(passed_on), (), now, asks=True)

    def _pass_up(self, client: Downstream, header: Header, head: bytes, frames: Sequence[Frame], now: float) -> None:
        op = header.get("op")
        if "release" in header or "retire" in header:
            client.loans.take_back(list_of(str, header, "release"), list_of(str, header, "retire"))
        if client.downloads:  # A client gives up the rest of a reply by confirming it.
            for request_id in list_of(int, header, "confirm"):
                client.downloads.pop(request_id, None)
        if op == "gone":  # A relay further down has lost this client.
            self.drop(client)
            return
        if op == "prove":
            client.local = self._pool.is_proved_by(header.get("nonce"))
            return
        if op == "more":
            check_fields(header, {"id": INT})
            self._deliver(client, client.downloads.more(header["id"]))
        elif op == "weights.fetch" and not header.get("notice"):
            _check_fetch(header)
            client.rights.require_sight(str(client.hello.get("namespace")))  # The cache was filled with another key.
            client.fetches[header["id"]], head = header, headers.pack({**header, "notice": True})
        self._forward(client, head, frames, now, asks=op == "ping", may_linger=client.is_slow and op in _UNHURRIED)

    def _forward(
        self,
        client: Downstream,
        head: bytes,
        frames: Sequence[Frame],
        now: float,
        *,
        asks: bool,
        may_linger: bool = False,
    ) -> None:
        self.bytes_up.add(size := len(head) + sum(map(len, frames)), now)
        if may_linger and size <= _LARGEST_BUNDLED and self._uplink.bundles:
            sent = self._uplink.send_soon((client.via, head, list(map(bytes, frames))), now, wants_answer=asks)
        else:
            sent = self._uplink.send([client.via, head, *frames], now, wants_answer=asks)
        if not sent:
            self.turn_away(client.route, Unavailable("the relay's broker has stopped reading"))

    def _answer(self, client: Downstream, fetch: Header, found: WeightsVersion | Error, *, moved: bool = False) -> None:
        if client.via not in self._by_via:
            return
        if isinstance(found, Error):
            self._deliver(client, [({**Reply.of(found).result, "id": fetch["id"]}, ())])
            return
        header, values = found.answer(fetch, mapped=client.local)
        header["id"] = fetch["id"]
        resume = functools.partial(self._answer, client, fetch, found, moved=True)
        if not values:
            self._deliver(client, [(header, ())])
        elif moved or not (client.local and self._offloader.move(values[0], time.monotonic(), resume)):
            messages = client.downloads.start(header, values, lambda value: client.local and client.loans.lend(value))
            self._deliver(client, messages)

    def _deliver(self, client: Downstream, messages: list[Message]) -> None:
        if not all(self._send(client.route, [headers.pack(header), *frames]) for header, frames in messages):
            self.drop(client)


def _check_fetch(fetch: Header) -> None:
    """The broker's answer does not prove a fetch sound: a request whose id is in use gets that id's reply."""
    OPERATIONS["weights.fetch"].check(fetch)
    check_fields(fetch, {"name": TEXT})
    only_of(fetch)
