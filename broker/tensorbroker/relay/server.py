"""A relay: the loop, with a connection to the broker behind it."""

import contextlib
import secrets
import time
from collections.abc import Mapping
from typing import Any

from tensorbroker.client.options import Options
from tensorbroker.monitor.diagnosis.context import Finding
from tensorbroker.monitor.loop_stats import LoopStats
from tensorbroker.monitor.query import Query, StatsCallback
from tensorbroker.net.dialer import Dialer
from tensorbroker.net.keys import ClientKey
from tensorbroker.relay.proxy import Proxy
from tensorbroker.relay.uplink import Uplink
from tensorbroker.relay.weights_cache import WeightsCache
from tensorbroker.server.event_loop import TURN, EventLoop


class Relay(EventLoop):
    def _open(self, undo: contextlib.ExitStack) -> None:
        config = self.config
        assert config.upstream is not None
        key = None if config.upstream_key is None else ClientKey.read(config.upstream_key)
        self._options = options = Options(
            secrets.token_hex(8), config.upstream.reachable(), "default", "relay", key, 60.0, shm=False, numpy=True
        )
        self._cache = WeightsCache(config, options, self._sockets.pub, self._offloader, self._post)
        undo.callback(self._cache.close)
        dialer = Dialer(self._context, self._poller, options.address, key, sndhwm=1 << 16)
        undo.callback(dialer.close)
        self._uplink = Uplink(dialer, self._lost)
        self._proxy = Proxy(config, self._pool, self._offloader, self._cache, self._uplink, self._sockets.send)
        self._handler, self._publisher = self._proxy, self._cache.publisher
        self._loop_stats = LoopStats(config.lease, time.monotonic())

    def _tick(self, now: float) -> None:
        self._proxy.expire(now)
        self._uplink.tick(now)
        self._cache.tick(now)

    def _end_turn(self, ready: Mapping[Any, int], now: float) -> float:
        started = now
        while now - started < TURN and (message := self._uplink.receive()):
            now = time.monotonic()
            if len(message) > 1:  # A message of one frame only probes whether this relay is there.
                self._proxy.from_broker(message[0].bytes, message[1].bytes, message[2:], now)
        if self._uplink.dialer.monitor in ready and message is None:  # Messages from before a disconnection go first.
            self._uplink.read_monitor(now)
        if now >= self._uplink.due:
            self._uplink.flush()
        return self._uplink.due

    def _lost(self) -> None:
        self._proxy.turn_all_away()
        self._cache.close_watches()

    def _stats(self, query: Query, answer: StatsCallback, now: float) -> None:
        proxy, upstream = self._proxy, self._options.address.url()
        obstacle = self._uplink.dialer.obstacle()
        unreached = f"This relay cannot reach {upstream}{f': {obstacle}' if obstacle else ''}"
        trouble = str(self._uplink.refusal or f"{unreached}. Start it, or correct --upstream.")
        stats = {
            "diagnosis": [] if self._uplink.online else [Finding("upstream_unreachable", trouble)._asdict()],
            "broker": {
                **self._loop_stats.stats(now),
                "upstream": upstream,
                "clients": len(proxy.connected),
                "max_clients": self.config.limits.clients,
                "bytes_in": proxy.bytes_up.total,
                "bytes_in_rate": proxy.bytes_up.rate(now),
                "bytes_out": proxy.bytes_down.total,
                "bytes_out_rate": proxy.bytes_down.rate(now),
                "shm": self._pool.stats(),
            },
            "namespaces": {},
            "clients": [],
            "departed": [],
            "paging": query.paging(0, 0),
        }
        answer(stats, now)
