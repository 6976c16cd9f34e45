"""Tells a relay's subscribers of each version of some weights.

It keeps a request waiting at the broker for the next version, which unlike PUB needs no second port. A watch that may
have missed something is not repaired: it is closed, and a new one starts by asking for the newest.
"""

import functools
from collections.abc import Callable

from tensorbroker._errors import Error, Finished
from tensorbroker.protocol.client_session import Call
from tensorbroker.protocol.topics import DATA
from tensorbroker.protocol.weights_version import PUSH_LIMIT, WeightsVersion
from tensorbroker.relay.cache_entry import Host, union
from tensorbroker.server.publisher import Name


class Watch:
    def __init__(self, name: Name, host: Host) -> None:
        self.announced: WeightsVersion | None = None  # the last news that subscribers were given
        self.closed = False
        self._name, self._host = name, host
        self._heard: list[int] | None = None  # ahead of `announced` while a version that is to be pushed downloads
        self._withdraw: Callable[[], None] | None = None  # the request, while there is one

    def ask(self) -> None:
        if self._withdraw is None:
            fields = {"have": self._heard, "wait": self.announced is not None, "notice": True}
            self._withdraw = self._host.fetch(self._name, fields, self._answered)

    def close(self) -> None:
        self.closed = True
        if self._withdraw is not None:
            self._withdraw()

    def _answered(self, call: Call) -> None:
        self._withdraw = None
        if isinstance(call.error, Finished):  # nothing may wait now, yet versions may come: the next tick asks again
            return
        self.closed |= call.error is not None
        if self.closed:
            return
        news = WeightsVersion(self._host.limits, call.result["stamp"], size=call.result["size"])
        self._heard = news.stamp
        pushed = [topic.only for topic in self._host.topics(self._name) if topic.channel == DATA]
        if pushed and self.announced is not None and news.size <= PUSH_LIMIT:
            self._host.obtain(self._name, call.result, union(pushed), functools.partial(self._obtained, news))
        else:
            self._announce(news)
        self.ask()

    def _obtained(self, news: WeightsVersion, found: WeightsVersion | Error) -> None:
        self._announce(found if isinstance(found, WeightsVersion) and found.values else news)

    def _announce(self, version: WeightsVersion) -> None:
        if not self.closed and (self.announced is None or (self.announced.stamp or []) < (version.stamp or [])):
            self.announced = WeightsVersion(self._host.limits, version.stamp, size=version.size)
            self._host.announce(self._name, version)
