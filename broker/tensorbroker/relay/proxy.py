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
from tensorbroker.protocol.weights_version import WeightsVersion, needs_data, only_of
from tensorbroker.relay.uplink import Uplink
from tensorbroker.relay.weights_cache import WeightsCache
from tensorbroker.server.responder import Send, refusal
from tensorbroker.shm.offload import Offloader
from tensorbroker.shm.pool import Loans, Pool
from tensorbroker.wire import header as headers
from tensorbroker.wire.header import Header
from tensorbroker.wire.value import Frame

log = logging.getLogger("tensorbroker")

_GONE = headers.pack({"op": "gone"})


@dataclass(eq=False)
class Downstream:
    """One connection of a client."""

    route: Route
    via: bytes
    hello: Header
    loans: Loans
    heard: float
    key: str | None = None
    local: bool = False  # it has proved that it can map the relay's segments
    fetches: dict[int, Header] = field(default_factory=dict)  # that the broker has yet to answer
    downloads: Downloads = field(default_factory=Downloads)


class Proxy:
    def __init__(
        self, config: Config, pool: Pool, offloader: Offloader, weights_cache: WeightsCache, uplink: Uplink, send: Send
    ) -> None:
        self.downstreams: OrderedDict[Route, Downstream] = OrderedDict()  # the longest silent first
        self.bytes_up, self.bytes_down = Meter(time.monotonic()), Meter(time.monotonic())
        self._uplink = uplink
        self._config, self._pool, self._offloader, self._weights_cache, self._send = (
            config,
            pool,
            offloader,
            weights_cache,
            send,
        )
        self._by_via: dict[bytes, Downstream] = {}
        self._numbers = itertools.count()

    def from_client(self, route: Route, head: bytes, frames: Sequence[Frame], now: float) -> None:
        header: Header = {}
        try:
            self._weights_cache.limits.check("header_bytes", len(head), "bytes in one header")
            header = headers.unpack(head)
            if header.get("op") == "hello":
                self._admit(route, header, now)
            elif (downstream := self.downstreams.get(route)) is None:
                self.turn_away(route, Unavailable("this connection must say hello first"))
            else:
                downstream.heard = now
                self.downstreams.move_to_end(route)
                self._pass_up(downstream, header, head, frames, now)
        except Error as error:
            self._send(route, [refusal(header, error)])
        except Exception as error:
            log.exception("a message could not be handled")
            self._send(route, [refusal(header, Error(f"the relay failed: {quote(error)}"))])

    def from_broker(self, via: bytes, head: bytes, frames: Sequence[Frame], now: float) -> None:
        if (downstream := self._by_via.get(via)) is None:
            return
        self.bytes_down.add(len(head) + sum(map(len, frames)), now)
        header = headers.unpack(head)
        op = header.get("op")
        if op == "welcome":
            self._uplink.lease = header["lease"]
            self._weights_cache.begin(header)
            folder = self._pool.folder and str(self._pool.folder.path)
            head = headers.pack({**header, "pub": self._config.pub.port, "shm": folder, "relay": True})
        elif op == "removed":
            self._weights_cache.forget(downstream.hello["namespace"], header["kind"], header["name"])
        elif (
            op is None
            and (fetch := downstream.fetches.pop(header["id"], None))
            and needs_data(header.get("stamp"), fetch)
        ):
            name, answer = (
                (downstream.hello["namespace"], fetch["name"]),
                functools.partial(self._answer, downstream, fetch),
            )
            self._weights_cache.obtain(name, header, only_of(fetch), answer)
            return
        if not self._send(downstream.route, [head, *frames]) or op in ("bye", "rejoin"):
            self.drop(downstream)
        if op == "rejoin" and header["error"] == "Unauthorized":  # our own key was revoked: a handshake will say so
            self._uplink.reconnect()

    def drop(self, downstream: Downstream) -> None:
        if self._by_via.pop(downstream.via, None):
            del self.downstreams[downstream.route]
            downstream.loans.abandon()
            downstream.downloads.clear()
            self._uplink.send([downstream.via, _GONE], downstream.heard)

    def turn_away(self, route: Route, error: Error) -> None:
        """The client connects again, and sends its open requests once more."""
        if route in self.downstreams:
            self.drop(self.downstreams[route])
        self._send(route, [refusal({}, error, rejoin=True)])

    def turn_all_away(self) -> None:
        for route in list(self.downstreams):
            self.turn_away(route, Unavailable("the relay has lost its broker"))

    def expire(self, now: float) -> None:
        while (
            self.downstreams and (downstream := next(iter(self.downstreams.values()))).heard + self._uplink.lease < now
        ):
            self.drop(downstream)

    def _admit(self, route: Route, hello: Header, now: float) -> None:
        if route in self.downstreams:
            self.drop(self.downstreams[route])
        if self._uplink.refusal is not None:
            raise type(self._uplink.refusal)(*self._uplink.refusal.args)
        self._config.limits.check("clients", len(self.downstreams) + 1, "clients of one relay")
        downstream = Downstream(route, VIA + next(self._numbers).to_bytes(6), hello, Loans(self._pool), now)
        self.downstreams[route] = self._by_via[downstream.via] = downstream
        self._forward(
            downstream, headers.pack({"relay": socket.gethostname() or "unknown", **hello}), (), now, asks=True
        )

    def _pass_up(
        self, downstream: Downstream, header: Header, head: bytes, frames: Sequence[Frame], now: float
    ) -> None:
        op = header.get("op")
        if "release" in header or "retire" in header:
            downstream.loans.take_back(list_of(str, header, "release"), list_of(str, header, "retire"))
        if op == "gone":  # from a relay further down
            self.drop(downstream)
            return
        if op == "prove":
            downstream.local = self._pool.is_proved_by(header.get("nonce"))
            return
        if op == "more":
            check_fields(header, {"id": INT})
            self._deliver(downstream, downstream.downloads.more(header["id"]))
        elif op == "weights.fetch" and not header.get("notice"):
            _check_fetch(header)
            downstream.fetches[header["id"]], head = header, headers.pack({**header, "notice": True})
        self._forward(downstream, head, frames, now, asks=op == "ping")

    def _forward(self, downstream: Downstream, head: bytes, frames: Sequence[Frame], now: float, *, asks: bool) -> None:
        self.bytes_up.add(len(head) + sum(map(len, frames)), now)
        if not self._uplink.send([downstream.via, head, *frames], now, wants_answer=asks):
            self.turn_away(downstream.route, Unavailable("the relay's broker has stopped reading"))

    def _answer(
        self, downstream: Downstream, fetch: Header, found: WeightsVersion | Error, *, moved: bool = False
    ) -> None:
        if downstream.via not in self._by_via:
            return
        if isinstance(found, Error):
            self._deliver(downstream, [({**Reply.of(found).result, "id": fetch["id"]}, ())])
            return
        only = only_of(fetch)
        header, values = {**found.notice(only), "id": fetch["id"]}, found.part(only, mapped=downstream.local)
        resume = functools.partial(self._answer, downstream, fetch, found, moved=True)
        if not values:
            self._deliver(downstream, [(header, ())])
        elif moved or not (downstream.local and self._offloader.move(values[0], time.monotonic(), resume)):
            self._deliver(
                downstream,
                downstream.downloads.start(header, values, lambda it: downstream.local and downstream.loans.lend(it)),
            )

    def _deliver(self, downstream: Downstream, messages: list[Message]) -> None:
        if not all(self._send(downstream.route, [headers.pack(header), *frames]) for header, frames in messages):
            self.drop(downstream)


def _check_fetch(fetch: Header) -> None:
    """The broker's answer does not vouch for it: a request with an id already in use gets that id's reply."""
    OPERATIONS["weights.fetch"].check(fetch)
    check_fields(fetch, {"name": TEXT})
    only_of(fetch)
