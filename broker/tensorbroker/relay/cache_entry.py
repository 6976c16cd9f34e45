"""A relay's copy of some weights. It downloads one version at a time, and each to its end."""

import functools
import time
from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

from tensorbroker._errors import Error, LimitExceeded
from tensorbroker.protocol.client_session import Call
from tensorbroker.protocol.topics import Topic
from tensorbroker.protocol.weights_version import Only, WeightsVersion
from tensorbroker.server.publisher import Name
from tensorbroker.wire.header import Header
from tensorbroker.wire.limits import Limits

Then = Callable[[WeightsVersion | Error], None]

_LONGEST_KEYS = 4096  # characters. Beyond that the whole is fetched, so that no client's keys overfill a shared request


class Host(Protocol):
    """What a mirror and a watch need of their relay."""

    limits: Limits
    max_memory: int

    def fetch(self, name: Name, fields: Header, then: Callable[[Call], None]) -> Callable[[], None]:
        """Asks the broker. Returns a function that withdraws the request."""

    def topics(self, name: Name) -> set[Topic]: ...

    def obtain(self, name: Name, notice: Header, only: Only, then: Then) -> None: ...

    def announce(self, name: Name, version: WeightsVersion) -> None: ...


class _Waiter(NamedTuple):
    stamp: list[int]
    only: Only
    then: Then


class CacheEntry:
    def __init__(self, name: Name, host: Host) -> None:
        self.used = time.monotonic()
        self.downloading = False
        self._name, self._host = name, host
        self._version = WeightsVersion(host.limits)
        self._asked: list[Only] = []  # the keys wanted since the last download began, if any, as one entry
        self._waiters: list[_Waiter] = []  # for a download that has yet to begin

    def obtain(self, notice: Header, only: Only, then: Then) -> None:
        """Calls `then` with that version or a later one, holding at least those keys."""
        self.used, self._asked = time.monotonic(), [union([*self._asked, only])]
        if notice["size"] > self._host.max_memory:
            sizes = f"{notice['size']:,} bytes, and the relay's max_memory is {self._host.max_memory:,}"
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
        """Of all the keys that anyone here follows, so that the version need not cross the network again."""
        waiters, self._waiters = self._waiters, []
        followed = [topic.only for topic in self._host.topics(self._name)]
        keys = union([*self._asked, *followed, *(waiter.only for waiter in waiters)])
        self.downloading, self._asked, self._version = True, [], WeightsVersion(self._host.limits)
        self._host.fetch(self._name, {"only": keys}, functools.partial(self._downloaded, keys, waiters))

    def _downloaded(self, keys: Only, waiters: list[_Waiter], call: Call) -> None:
        """Those who waited from its start take the outcome, whatever it is. Those who came later may want more."""
        if call.error is None:
            self._version = WeightsVersion(self._host.limits, call.result["stamp"], call.received, keys=keys)
        for waiter in waiters:
            waiter.then(call.error or self._version)
        later, self._waiters, self.downloading = self._waiters, [], False
        self._serve(later)


def union(parts: Collection[Only]) -> Only:
    keys = {key for part in parts for key in part}
    return tuple(sorted(keys)) if all(parts) and sum(map(len, keys)) <= _LONGEST_KEYS else ()
