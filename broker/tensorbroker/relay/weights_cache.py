"""All the weights that a relay's clients follow, and the relay's own clients of the broker, which fetch them."""

import dataclasses
import functools
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from tensorbroker._errors import Error, Finished, Invalid, LimitExceeded, log, quote
from tensorbroker.client.io_thread import IoThread
from tensorbroker.client.options import Options
from tensorbroker.config.options import Config
from tensorbroker.net.transport import Socket
from tensorbroker.protocol import PUSH_LIMIT, Call, Only, Topic, WeightsVersion
from tensorbroker.protocol.topics import DATA
from tensorbroker.protocol.weights_version import Link, recent
from tensorbroker.server.publisher import Name, Publisher
from tensorbroker.shm.offload import HEAVY, Offloader, Work
from tensorbroker.wire import Header, Limits, Value
from tensorbroker.wire.delta import Delta

OnVersion = Callable[[WeightsVersion | Error], None]

_LONGEST_KEYS = 4096  # Past this many characters the whole version is fetched, so that the request stays small.


class WeightsCache:
    """An entry and a watch for each weights in use. The relay's loop owns them, and the I/O threads post to it."""

    def __init__(
        self, config: Config, options: Options, pub: Socket, offloader: Offloader, post: Callable[[Work], None]
    ) -> None:
        self.limits, self.max_memory = config.limits, config.max_memory
        self.publisher = Publisher(pub, lambda name: self._watch(name).announced, "", config.lease)
        self._entries: dict[Name, CacheEntry] = {}
        self._watches: dict[Name, Watch] = {}
        self._options, self._offloader, self._post = options, offloader, post
        self.patch = offloader.patch
        self._threads: dict[str, IoThread] = {}  # Each namespace has a socket of its own, for weights to travel on.

    def begin(self, welcome: Header) -> None:
        """Takes on the broker's identity, as its welcome to a client gives it."""
        self.limits, self.publisher.lease = Limits.announced(welcome["limits"]), welcome["lease"]
        if welcome["epoch"] != self.publisher.epoch:
            self.publisher.epoch = welcome["epoch"]
            self._entries.clear()
            self.close_watches()

    def obtain(self, name: Name, notice: Header, only: Only, then: OnVersion) -> None:
        if name not in self._entries:
            self._entries[name] = CacheEntry(name, self)
        self._entries[name].obtain(notice, only, then)

    def forget(self, namespace: str, kind: str | None, name: str) -> None:
        """A resource was deleted, or with no `kind` the namespace was reset."""
        for key in {*self._watches, *self._entries} if kind is None else {(namespace, name)}:
            if key[0] == namespace and kind in (None, "weights"):
                self._entries.pop(key, None)
                if key in self._watches:
                    self._watches[key].close()

    def close_watches(self) -> None:
        """The broker has been out of reach, so any watch may have missed a version."""
        for watch in self._watches.values():
            watch.close()

    def tick(self, now: float) -> None:
        followed = self.publisher.topics.keys()
        for name in followed:
            self._watch(name)
        for name in self._watches.keys() - followed:
            self._watches.pop(name).close()
        for name in self._entries.keys() - followed:
            if not self._entries[name].downloading and now - self._entries[name].used > self.publisher.lease:
                del self._entries[name]
        for namespace in self._threads.keys() - {namespace for namespace, _ in (*self._entries, *self._watches)}:
            io = self._threads.pop(namespace)
            io.post(io.leave)

    def close(self) -> None:
        for io in self._threads.values():
            io.post(io.leave)
        for io in self._threads.values():
            io.thread.join()

    def fetch(
        self, name: Name, fields: Header, then: Callable[[Call], None], begun: Callable[[Call], None] | None = None
    ) -> Callable[[], None]:
        """Asks the broker. `begun` hears of a long reply. Returns a function that withdraws the request."""
        namespace = name[0]
        call = Call({"op": "weights.fetch", "name": name[1], "min_version": 1, **fields})
        call.on_done = lambda call: self._post(functools.partial(self._fetched, call, then))
        call.on_download = begun and (lambda call: self._post(functools.partial(begun, call)))
        if namespace not in self._threads or self._threads[namespace].status.stopped:
            try:
                self._threads[namespace] = IoThread(dataclasses.replace(self._options, namespace=namespace))
            except LimitExceeded as error:
                call.finish(LimitExceeded(f"the relay cannot fetch these weights: {error}"))
                return lambda: None
        io = self._threads[namespace]
        io.post(call)
        return lambda: io.abandon(call)

    def topics(self, name: Name) -> set[Topic]:
        return self.publisher.topics.get(name, set())

    def _fetched(self, call: Call, then: Callable[[Call], None]) -> None:
        call.on_done = None
        for value in call.received:
            if value.size >= HEAVY:
                self._offloader.free_off_loop(value, value.frames)
        then(call)

    def _watch(self, name: Name) -> "Watch":
        if name not in self._watches or self._watches[name].closed:
            self._watches[name] = Watch(name, self)
        self._watches[name].ask()
        return self._watches[name]


class _Waiter(NamedTuple):
    stamp: list[int]
    only: Only
    then: OnVersion


class CacheEntry:
    """The version last downloaded, and the clients that wait for a newer one. It downloads one at a time."""

    def __init__(self, name: Name, cache: WeightsCache) -> None:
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
        self.downloading, self._asked = True, []
        fields = {"only": keys, "base": self._version.stamp if self._version.covers(keys) else None}
        self._cache.fetch(self._name, fields, functools.partial(self._downloaded, keys, waiters), self._begun)

    def _begun(self, call: Call) -> None:
        if "bases" not in call.result and not call.done:  # The old version makes room for the whole new one.
            self._version = WeightsVersion(self._cache.limits)

    def _downloaded(self, keys: Only, waiters: list[_Waiter], call: Call) -> None:
        limits, base = self._cache.limits, self._version
        if call.error is not None or "bases" not in call.result:
            self._end(waiters, call.error or WeightsVersion(limits, call.result["stamp"], call.received, keys=keys))
            return
        stamp, (*changes, meta) = call.result["stamp"], call.received

        def patched(tree: Value | Error, now: float) -> None:
            if isinstance(tree, Value):
                kept = recent([*base.links, *links], min(tree.size, self._cache.max_memory - tree.size))
                self._end(waiters, WeightsVersion(limits, stamp, (tree, meta), keys=keys, links=kept))
            else:
                log.warning("weights %s are fetched whole, since %s", quote(self._name[1]), tree)
                self._version, self._waiters = WeightsVersion(limits), waiters + self._waiters
                self._download()

        try:
            links = [Link(at, Delta(each, limits)) for at, each in zip(call.result["bases"], changes, strict=True)]
            if links[0].base != base.stamp:
                raise Invalid("the base of a delta is gone")
        except Error as error:
            patched(error, 0.0)
        else:
            self._cache.patch(base.values[0], [link.delta for link in links], limits, time.monotonic(), patched)

    def _end(self, waiters: list[_Waiter], outcome: WeightsVersion | Error) -> None:
        """Clients that waited from a download's start take its outcome, whatever that is. Later ones may want more."""
        self._version = outcome if isinstance(outcome, WeightsVersion) else WeightsVersion(self._cache.limits)
        for waiter in waiters:
            waiter.then(outcome)
        later, self._waiters, self.downloading = self._waiters, [], False
        self._serve(later)


def union(parts: Collection[Only]) -> Only:
    keys = {key for part in parts for key in part}
    return tuple(sorted(keys)) if all(parts) and sum(map(len, keys)) <= _LONGEST_KEYS else ()


class Watch:
    """Tells the relay's subscribers of each version of some weights.

    It keeps a request waiting at the broker for the next version, which unlike PUB needs no second port. A watch that
    may have missed something is not repaired: it is closed, and a new one starts by asking for the newest.
    """

    def __init__(self, name: Name, cache: WeightsCache) -> None:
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
            self._cache.publisher.announce(self._name, version, time.monotonic())
