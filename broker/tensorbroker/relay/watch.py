"""Tells a relay's subscribers of each version of some weights.

It keeps a request waiting at the broker for the next version, which unlike PUB needs no second port. A watch that may
have missed something is not repaired: it is closed, and a new one starts by asking for the newest.
"""

import functools
from collections.abc import Callable

from tensorbroker._errors import Error, Finished
from tensorbroker.protocol.call import Call
from tensorbroker.protocol.topics import DATA
from tensorbroker.protocol.weights_version import PUSH_LIMIT, WeightsVersion
from tensorbroker.relay.cache_entry import Cache, union
from tensorbroker.server.publisher import Name


class Watch:
    """The open request, and the newest versions heard of and announced. The relay's loop owns it."""

    def __init__(self, name: Name, cache: Cache) -> None:
        self.announced: WeightsVersion | None = None  # Subscribers were last told of this one.
        self.closed = False
        self._name, self._cache = name, cache
        self._heard: list[int] | None = None  # This is ahead of `announced` while a version downloads to be pushed.
        self._withdraw: Callable[[], None] | None = None  # This withdraws the request, while there is one.

    def ask(self) -> None:
        if self._withdraw is None:
            fields = {"have": self._heard, "wait": self.announced is not None, "notice": True}
            self._withdraw = self._cache.fetch(self._name, fields, self._answered)

    def close(self) -> None:
        self.closed = True
        if self._withdraw is not None:
            self._withdraw()

    def _answered(self, call: Call) -> None:
        self._withdraw = None
        if isinstance(call.error, Finished):  # No request may wait now, but versions may come. The next tick asks.
            return
        self.closed |= call.error is not None
        if self.closed:
            return
        news = WeightsVersion(self._cache.limits, call.result["stamp"], size=call.result["size"])
        self._heard = news.stamp
        pushed = [topic.only for topic in self._cache.topics(self._name) if topic.channel == DATA]
        if pushed and self.announced is not None and news.size <= PUSH_LIMIT:
            self._cache.obtain(self._name, call.result, union(pushed), functools.partial(self._obtained, news))
        else:
            self._announce(news)
        self.ask()

    def _obtained(self, news: WeightsVersion, found: WeightsVersion | Error) -> None:
        self._announce(found if isinstance(found, WeightsVersion) and found.values else news)

    def _announce(self, version: WeightsVersion) -> None:
        if not self.closed and (self.announced is None or (self.announced.stamp or []) < (version.stamp or [])):
            self.announced = WeightsVersion(self._cache.limits, version.stamp, size=version.size)
            self._cache.announce(self._name, version)
