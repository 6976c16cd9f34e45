"""Passes messages between a relay's clients and the broker, and answers for shared memory and weights on the way."""

import functools
import itertools
import logging
import socket
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorbroker._errors import Error, Unavailable, quote
from tensorbroker.config.options import Config
from tensorbroker.net.transport import VIA
from tensorbroker.protocol.downloads import Downloads, Message
from tensorbroker.protocol.meter import Meter
from tensorbroker.protocol.operations import INT, OPERATIONS, TEXT, check_fields, list_of
from tensorbroker.protocol.server_session import Reply, Route
from tensorbroker.protocol.weights_version import Edition, only_of
from tensorbroker.relay.uplink import Uplink
from tensorbroker.relay.weights_cache import Mirrors
from tensorbroker.server.responder import Send, refusal
from tensorbroker.shm.offload import Mover
from tensorbroker.shm.pool import Holdings, Pool
from tensorbroker.wire import header as headers
from tensorbroker.wire.header import Header
from tensorbroker.wire.value import Frame

log = logging.getLogger("tensorbroker")

_GONE = headers.pack({"op": "gone"})


@dataclass(eq=False)
class Guest:
    """One connection of a client."""

    route: Route
    via: bytes
    hello: Header
    holdings: Holdings
    heard: float
    key: str | None = None
    local: bool = False  # it has proved that it can map the relay's segments
    fetches: dict[int, Header] = field(default_factory=dict)  # that the broker has yet to answer
    downloads: Downloads = field(default_factory=Downloads)


class Switchboard:
    def __init__(self, config: Config, pool: Pool, mover: Mover, mirrors: Mirrors, uplink: Uplink, send: Send) -> None:
        self.guests: OrderedDict[Route, Guest] = OrderedDict()  # the longest silent first
        self.bytes_up, self.bytes_down = Meter(time.monotonic()), Meter(time.monotonic())
        self._uplink = uplink
        self._config, self._pool, self._mover, self._mirrors, self._send = config, pool, mover, mirrors, send
        self._by_via: dict[bytes, Guest] = {}
        self._numbers = itertools.count()

    def from_client(self, route: Route, head: bytes, frames: Sequence[Frame], now: float) -> None:
        header: Header = {}
        try:
            self._mirrors.limits.check("header_bytes", len(head), "bytes in one header")
            header = headers.unpack(head)
            if header.get("op") == "hello":
                self._admit(route, header, now)
            elif (guest := self.guests.get(route)) is None:
                self.turn_away(route, Unavailable("this connection must say hello first"))
            else:
                guest.heard = now
                self.guests.move_to_end(route)
                self._pass_up(guest, header, head, frames, now)
        except Error as error:
            self._send(route, [refusal(header, error)])
        except Exception as error:
            log.exception("a message could not be handled")
            self._send(route, [refusal(header, Error(f"the relay failed: {quote(error)}"))])

    def from_broker(self, via: bytes, head: bytes, frames: Sequence[Frame], now: float) -> None:
        if (guest := self._by_via.get(via)) is None:
            return
        self.bytes_down.add(len(head) + sum(map(len, frames)), now)
        header = headers.unpack(head)
        op = header.get("op")
        if op == "welcome":
            self._uplink.lease = header["lease"]
            self._mirrors.begin(header)
            folder = self._pool.folder and str(self._pool.folder.path)
            head = headers.pack({**header, "pub": self._config.pub.port, "shm": folder, "relay": True})
        elif op == "removed":
            self._mirrors.forget(guest.hello["namespace"], header["kind"], header["name"])
        elif op is None and (fetch := guest.fetches.pop(header["id"], None)) and _lacks(fetch, header):
            name, answer = (guest.hello["namespace"], fetch["name"]), functools.partial(self._answer, guest, fetch)
            self._mirrors.obtain(name, header, only_of(fetch), answer)
            return
        if not self._send(guest.route, [head, *frames]) or op in ("bye", "rejoin"):
            self.drop(guest)
        if op == "rejoin" and header["error"] == "Unauthorized":  # our own key was revoked: a handshake will say so
            self._uplink.reconnect()

    def drop(self, guest: Guest) -> None:
        if self._by_via.pop(guest.via, None):
            del self.guests[guest.route]
            guest.holdings.abandon()
            guest.downloads.clear()
            self._uplink.send([guest.via, _GONE], guest.heard)

    def turn_away(self, route: Route, error: Error) -> None:
        """The client connects again, and sends its open requests once more."""
        if route in self.guests:
            self.drop(self.guests[route])
        self._send(route, [refusal({}, error, rejoin=True)])

    def turn_all_away(self) -> None:
        for route in list(self.guests):
            self.turn_away(route, Unavailable("the relay has lost its broker"))

    def expire(self, now: float) -> None:
        while self.guests and (guest := next(iter(self.guests.values()))).heard + self._uplink.lease < now:
            self.drop(guest)

    def _admit(self, route: Route, hello: Header, now: float) -> None:
        if route in self.guests:
            self.drop(self.guests[route])
        if self._uplink.refusal is not None:
            raise type(self._uplink.refusal)(*self._uplink.refusal.args)
        self._config.limits.check("clients", len(self.guests) + 1, "clients of one relay")
        guest = Guest(route, VIA + next(self._numbers).to_bytes(6), hello, Holdings(self._pool), now)
        self.guests[route] = self._by_via[guest.via] = guest
        self._forward(guest, headers.pack({"relay": socket.gethostname() or "unknown", **hello}), (), now, asks=True)

    def _pass_up(self, guest: Guest, header: Header, head: bytes, frames: Sequence[Frame], now: float) -> None:
        op = header.get("op")
        if "release" in header or "retire" in header:
            guest.holdings.take_back(list_of(str, header, "release"), list_of(str, header, "retire"))
        if op == "gone":  # from a relay further down
            self.drop(guest)
            return
        if op == "prove":
            guest.local = self._pool.is_proved_by(header.get("nonce"))
            return
        if op == "more":
            check_fields(header, {"id": INT})
            self._deliver(guest, guest.downloads.more(header["id"]))
        elif op == "weights.fetch" and not header.get("notice"):
            _check_fetch(header)
            guest.fetches[header["id"]], head = header, headers.pack({**header, "notice": True})
        self._forward(guest, head, frames, now, asks=op == "ping")

    def _forward(self, guest: Guest, head: bytes, frames: Sequence[Frame], now: float, *, asks: bool) -> None:
        self.bytes_up.add(len(head) + sum(map(len, frames)), now)
        if not self._uplink.send([guest.via, head, *frames], now, wants_answer=asks):
            self.turn_away(guest.route, Unavailable("the relay's broker has stopped reading"))

    def _answer(self, guest: Guest, fetch: Header, found: Edition | Error, *, moved: bool = False) -> None:
        if guest.via not in self._by_via:
            return
        if isinstance(found, Error):
            self._deliver(guest, [({**Reply.of(found).result, "id": fetch["id"]}, ())])
            return
        only = only_of(fetch)
        header, values = {**found.notice(only), "id": fetch["id"]}, found.part(only, mapped=guest.local)
        resume = functools.partial(self._answer, guest, fetch, found, moved=True)
        if not values:
            self._deliver(guest, [(header, ())])
        elif moved or not (guest.local and self._mover.move(values[0], time.monotonic(), resume)):
            self._deliver(
                guest, guest.downloads.start(header, values, lambda it: guest.local and guest.holdings.lend(it))
            )

    def _deliver(self, guest: Guest, messages: list[Message]) -> None:
        if not all(self._send(guest.route, [headers.pack(header), *frames]) for header, frames in messages):
            self.drop(guest)


def _check_fetch(fetch: Header) -> None:
    """The broker's answer does not vouch for it: a request with an id already in use gets that id's reply."""
    OPERATIONS["weights.fetch"].check(fetch)
    check_fields(fetch, {"name": TEXT})
    only_of(fetch)


def _lacks(fetch: Header, notice: Header) -> bool:
    """Whether the broker would have sent the data with this answer."""
    stamp = notice.get("stamp")
    return stamp not in (None, fetch.get("have"), fetch.get("held")) and notice["stamp"][1] >= fetch["min_version"]
