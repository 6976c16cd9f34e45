"""A relay's copy of some weights. It downloads one version at a time, and each to its end."""

import functools
import time
from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

from tensorbroker._errors import Error, LimitExceeded
from tensorbroker.protocol.call import Call
from tensorbroker.protocol.topics import Topic
from tensorbroker.protocol.weights_version import Only, WeightsVersion
from tensorbroker.server.publisher import Name
from tensorbroker.wire.header import Header
from tensorbroker.wire.limits import Limits

OnVersion = Callable[[WeightsVersion | Error], None]

_LONGEST_KEYS = 4096  # Past this many characters the whole version is fetched, so that the request stays small.


class Cache(Protocol):
    """What an entry and a watch need of the cache."""

    limits: Limits
    max_memory: int

    def fetch(self, name: Name, fields: Header, then: Callable[[Call], None]) -> Callable[[], None]:
        """Asks the broker. Returns a function that withdraws the request."""

    def topics(self, name: Name) -> set[Topic]: ...

    def obtain(self, name: Name, notice: Header, only: Only, then: OnVersion) -> None: ...

    def announce(self, name: Name, version: WeightsVersion) -> None: ...


class _Waiter(NamedTuple):
    stamp: list[int]
    only: Only
    then: OnVersion


class CacheEntry:
    """The version last downloaded, and the clients that wait for a newer one. The relay's loop owns it."""

    def __init__(self, name: Name, cache: Cache) -> None:
        self.used = time.monotonic()
        self.downloading = False
        self._name, self._cache = name, cache
        self._version = WeightsVersion(cache.limits)
        self._asked: list[Only] = []  # If any keys were wanted since the last download began, this holds their union.
        self._waiters: list[_Waiter] = []  # These wait for a download that has yet to begin.

    def obtain(self, notice: Header, only: Only, then: OnVersion) -> None:
        """Calls `then` with that version or a later one, holding at least those keys."""
        self.used, self._asked = time.monotonic(), [union([*self._asked, only])]
        if notice["size"] > self._cache.max_memory:
            sizes = f"{notice['size']:,} bytes, and the relay's max_memory is {self._cache.max_memory:,}"
            then(LimitExceeded(f"these weights take {sizes}"))
        else:
            self._serve([_Waiter(notice["stamp"], only, then)])

    def _serve(self, waiters: list[_Waiter]) -> None:
        for waiter in waiters:
            if (self._version.stamp or []) >= waiter.stamp and self._version.covers(waiter.only):
                waiter.then(self._version)
            else:
                self._waiters.append(waiter)
        if self._waiters and not self.downloading:
            self._download()

    def _download(self) -> None:
        """Fetches all the keys that any client follows, so that the version need not cross the network again."""
        waiters, self._waiters = self._waiters, []
        followed = [topic.only for topic in self._cache.topics(self._name)]
        keys = union([*self._asked, *followed, *(waiter.only for waiter in waiters)])
        self.downloading, self._asked, self._version = True, [], WeightsVersion(self._cache.limits)
        self._cache.fetch(self._name, {"only": keys}, functools.partial(self._downloaded, keys, waiters))

    def _downloaded(self, keys: Only, waiters: list[_Waiter], call: Call) -> None:
        """Clients that waited from a download's start take its outcome, whatever that is. Later ones may want more."""
        if call.error is None:
            self._version = WeightsVersion(self._cache.limits, call.result["stamp"], call.received, keys=keys)
        for waiter in waiters:
            waiter.then(call.error or self._version)
        later, self._waiters, self.downloading = self._waiters, [], False
        self._serve(later)


def union(parts: Collection[Only]) -> Only:
    keys = {key for part in parts for key in part}
    return tuple(sorted(keys)) if all(parts) and sum(map(len, keys)) <= _LONGEST_KEYS else ()
