"""All the weights that a relay's clients follow, and the relay's own clients of the broker, which fetch them."""

import dataclasses
import functools
import time
from collections.abc import Callable

from tensorbroker.client.io_thread import IoThread
from tensorbroker.client.options import Options
from tensorbroker.config.options import Config
from tensorbroker.net import transport
from tensorbroker.protocol.call import Call
from tensorbroker.protocol.topics import Topic
from tensorbroker.protocol.weights_version import Only, WeightsVersion
from tensorbroker.relay.cache_entry import CacheEntry, OnVersion
from tensorbroker.relay.watch import Watch
from tensorbroker.server.publisher import Name, Publisher
from tensorbroker.shm.offload import HEAVY, Offloader, Work
from tensorbroker.wire.header import Header
from tensorbroker.wire.limits import Limits


class WeightsCache:
    """An entry and a watch for each weights in use. The relay's loop owns them, and the I/O threads post to it."""

    def __init__(
        self,
        config: Config,
        options: Options,
        pub: transport.Socket,
        offloader: Offloader,
        post: Callable[[Work], None],
    ) -> None:
        self.limits, self.max_memory = config.limits, config.max_memory
        self.publisher = Publisher(pub, lambda name: self._watch(name).announced, "", config.lease)
        self._entries: dict[Name, CacheEntry] = {}
        self._watches: dict[Name, Watch] = {}
        self._options, self._offloader, self._post = options, offloader, post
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
        for key, watch in self._watches.items():
            if key[0] == namespace and (kind is None or (kind, name) == ("weights", key[1])):
                watch.close()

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

    def fetch(self, name: Name, fields: Header, then: Callable[[Call], None]) -> Callable[[], None]:
        namespace = name[0]
        if namespace not in self._threads or self._threads[namespace].status.stopped:
            self._threads[namespace] = IoThread(dataclasses.replace(self._options, namespace=namespace))
        call = Call({"op": "weights.fetch", "name": name[1], "min_version": 1, **fields})
        call.on_done = lambda call: self._post(functools.partial(self._fetched, call, then))
        io = self._threads[namespace]
        io.post(call)
        return lambda: io.abandon(call)

    def topics(self, name: Name) -> set[Topic]:
        return self.publisher.topics.get(name, set())

    def announce(self, name: Name, version: WeightsVersion) -> None:
        self.publisher.announce(name, version, time.monotonic())

    def _fetched(self, call: Call, then: Callable[[Call], None]) -> None:
        call.on_done = None
        for value in call.received:
            if value.size >= HEAVY:
                self._offloader.free_off_loop(value, value.frames)
        then(call)

    def _watch(self, name: Name) -> Watch:
        if name not in self._watches or self._watches[name].closed:
            self._watches[name] = Watch(name, self)
        self._watches[name].ask()
        return self._watches[name]
