"""One process's links to the shards: which of them answer, and calls that go to several at once."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from tensorbroker._errors import Error, Timeout, Unavailable
from tensorbroker.client.condition import Condition
from tensorbroker.client.connection import Connection
from tensorbroker.client.lifecycle import Connector
from tensorbroker.protocol.client_session import Call
from tensorbroker.protocol.heartbeat import GRACE
from tensorbroker.protocol.settings import describe_place

if TYPE_CHECKING:
    from tensorbroker.client.shards.writer import Writer

log = logging.getLogger("tensorbroker")

TICK = 0.05
"""Seconds between looks at whether a shard that is being waited for has gone down."""

_SILENCE = 3.0  # seconds without an answer, after which a shard whose socket is open is down
_PROBE = 0.5  # seconds that a call may be open before its shard is pinged


class Shard:
    def __init__(self, index: int, connection: Connection) -> None:
        self.index, self.connection, self.io = index, connection, connection.io
        self._probed = 0.0
        self._outage: dict[None, object] = {}  # setdefault and pop let just one thread tell of each change

    def __str__(self) -> str:
        return f"{describe_place(self.io.options.shard)}, at {self.io.options.address.url()},"

    def is_up(self) -> bool:
        """Warns when that changes. Raises if the broker has never let this client in, which is no outage."""
        io, now = self.io, time.monotonic()
        if io.stopped:
            return False
        if io.epoch is None and (refusal := io.refusal):
            raise type(refusal)(*refusal.args)
        if io.session.calls and now - self._probed > _PROBE:
            self._probed = now
            io.post(self._probe)
        hung_up = io.epoch is not None and not io.session.online
        if hung_up or io.heartbeat.silence(now) > min(_SILENCE, io.heartbeat.patience):
            if self._outage.setdefault(None, mine := object()) is mine:
                log.warning("%s is down: replay goes on without it", self)
            return False
        if self._outage and io.session.online and self._outage.pop(None, None):
            log.warning("%s is back", self)
        return True

    def _probe(self) -> None:
        """Runs on its I/O thread, whose own pings are too far apart to notice a frozen broker soon."""
        io, now = self.io, time.monotonic()
        oldest = next(iter(io.session.calls.values()), None)
        if oldest and now - oldest.since > _PROBE and io.session.online and io.heartbeat.silent_since is None:
            io.session.tell({"op": "ping"})
            io.heartbeat.ask(now)


class ScatterGather:
    """A call to each of several shards. `notify` runs, on an I/O thread, when the last has ended."""

    def __init__(self, calls: Mapping[Shard, Call], notify: Callable[[], None]) -> None:
        self.began = time.monotonic()
        self.pending = dict(calls)
        self._calls, self._notify = dict(calls), notify
        for shard, call in calls.items():
            call.on_done = functools.partial(self._ended, shard, call.on_done)
            shard.io.post(call)

    def answers(self, live: Collection[Shard]) -> dict[Shard, Call] | None:
        """The calls that a broker answered, or None while a live shard has yet to. It gives up on the others."""
        self.abandon(shard for shard in list(self.pending) if shard not in live)
        if self.pending:
            return None
        return {shard: call for shard, call in self._calls.items() if not isinstance(call.error, Unavailable)}

    def abandon(self, shards: Iterable[Shard] | None = None) -> None:
        for shard in list(self.pending) if shards is None else shards:
            if call := self.pending.pop(shard, None):
                del self._calls[shard]
                shard.connection.abandon(call)

    def _ended(self, shard: Shard, on_done: Callable[[Call], None] | None, call: Call) -> None:
        call.on_done = None
        if on_done is not None:
            on_done(call)
        if self.pending.pop(shard, None) and not self.pending:
            self._notify()


class Cluster:
    def __init__(self, connections: Sequence[Connection]) -> None:
        self.shards = [Shard(index, connection) for index, connection in enumerate(connections)]
        self.first = connections[0]
        self.writers: list[Writer] = []

    @staticmethod
    def of(connectors: Sequence[Connector]) -> "Cluster":
        connections = tuple([connector.connection for connector in connectors])
        return connections[0].state(connections, lambda: Cluster(connections))

    def live(self) -> list[Shard]:
        return [shard for shard in self.shards if shard.is_up()]

    def outage(self, since: float) -> Error:
        """What to tell a call that began at that time, when no shard is up. It is a `Timeout` while there is hope."""
        io, now = self.first.io, time.monotonic()
        if stopped := io.stopped:
            return Error(*stopped.args)
        silence = min(shard.io.heartbeat.silence(now) for shard in self.shards)
        kind = Unavailable if min(silence, now - since) > io.heartbeat.patience else Timeout
        return kind(f"none of the {len(self.shards)} shards has answered for {silence:.0f} s")

    def await_live(self, deadline: float | None) -> list[Shard]:
        began = time.monotonic()
        while not (live := self.live()):
            error = self.outage(began)
            if not isinstance(error, Timeout) or (deadline is not None and time.monotonic() >= deadline):
                raise error
            time.sleep(TICK)
        return live

    def ask(self, calls: Mapping[Shard, Call], deadline: float | None = None) -> dict[Shard, Call]:
        """Makes the calls at once, and returns those that were answered, perhaps with an error."""
        done = Condition()
        scatter = ScatterGather(calls, done.notify)
        try:
            while (answers := scatter.answers(self.live())) is None:
                now = time.monotonic()
                for shard in list(scatter.pending) if deadline is not None and now >= deadline else ():
                    if shard.io.heartbeat.silence(now) > GRACE:
                        raise Timeout(shard.io.describe_silence())
                done.wait(lambda: not scatter.pending, TICK)
        finally:
            scatter.abandon()
        return answers

    def catch_up(self, *, weights: bool = False) -> None:
        """Waits for the pipelined writes that nothing holds up."""
        for shard in self.live():
            shard.connection.catch_up(weights=weights)
        self.release()

    def release(self) -> None:
        with contextlib.suppress(Error):
            for writer in list(self.writers):
                writer.release()


def raise_any(calls: Iterable[Call]) -> None:
    for call in calls:
        if call.error is not None:
            raise type(call.error)(*call.error.args)
