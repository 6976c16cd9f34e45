"""One process's links to the shards: which of them answer, and calls that go to several at once."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from tensorbroker._errors import Error, Timeout, Unavailable
from tensorbroker.client.condition import Signal
from tensorbroker.client.connection import Channel
from tensorbroker.client.lifecycle import Connection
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
    def __init__(self, index: int, channel: Channel) -> None:
        self.index, self.channel, self.link = index, channel, channel.link
        self._probed = 0.0
        self._outage: dict[None, object] = {}  # setdefault and pop let just one thread tell of each change

    def __str__(self) -> str:
        return f"{describe_place(self.link.options.shard)}, at {self.link.options.address.url()},"

    def is_up(self) -> bool:
        """Warns when that changes. Raises if the broker has never let this client in, which is no outage."""
        link, now = self.link, time.monotonic()
        if link.stopped:
            return False
        if link.epoch is None and (refusal := link.refusal):
            raise type(refusal)(*refusal.args)
        if link.outbox.calls and now - self._probed > _PROBE:
            self._probed = now
            link.post(self._probe)
        hung_up = link.epoch is not None and not link.outbox.online
        if hung_up or link.pulse.silence(now) > min(_SILENCE, link.pulse.patience):
            if self._outage.setdefault(None, mine := object()) is mine:
                log.warning("%s is down: replay goes on without it", self)
            return False
        if self._outage and link.outbox.online and self._outage.pop(None, None):
            log.warning("%s is back", self)
        return True

    def _probe(self) -> None:
        """Runs on its I/O thread, whose own pings are too far apart to notice a frozen broker soon."""
        link, now = self.link, time.monotonic()
        oldest = next(iter(link.outbox.calls.values()), None)
        if oldest and now - oldest.since > _PROBE and link.outbox.online and link.pulse.silent_since is None:
            link.outbox.tell({"op": "ping"})
            link.pulse.ask(now)


class Fan:
    """A call to each of several shards. `notify` runs, on an I/O thread, when the last has ended."""

    def __init__(self, calls: Mapping[Shard, Call], notify: Callable[[], None]) -> None:
        self.began = time.monotonic()
        self.pending = dict(calls)
        self._calls, self._notify = dict(calls), notify
        for shard, call in calls.items():
            call.on_done = functools.partial(self._ended, shard, call.on_done)
            shard.link.post(call)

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
                shard.channel.abandon(call)

    def _ended(self, shard: Shard, on_done: Callable[[Call], None] | None, call: Call) -> None:
        call.on_done = None
        if on_done is not None:
            on_done(call)
        if self.pending.pop(shard, None) and not self.pending:
            self._notify()


class Fleet:
    def __init__(self, channels: Sequence[Channel]) -> None:
        self.shards = [Shard(index, channel) for index, channel in enumerate(channels)]
        self.first = channels[0]
        self.writers: list[Writer] = []

    @staticmethod
    def of(connections: Sequence[Connection]) -> "Fleet":
        channels = tuple([connection.channel for connection in connections])
        return channels[0].state(channels, lambda: Fleet(channels))

    def live(self) -> list[Shard]:
        return [shard for shard in self.shards if shard.is_up()]

    def outage(self, since: float) -> Error:
        """What to tell a call that began at that time, when no shard is up. It is a `Timeout` while there is hope."""
        link, now = self.first.link, time.monotonic()
        if stopped := link.stopped:
            return Error(*stopped.args)
        silence = min(shard.link.pulse.silence(now) for shard in self.shards)
        kind = Unavailable if min(silence, now - since) > link.pulse.patience else Timeout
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
        done = Signal()
        fan = Fan(calls, done.notify)
        try:
            while (answers := fan.answers(self.live())) is None:
                now = time.monotonic()
                for shard in list(fan.pending) if deadline is not None and now >= deadline else ():
                    if shard.link.pulse.silence(now) > GRACE:
                        raise Timeout(shard.link.describe_silence())
                done.wait(lambda: not fan.pending, TICK)
        finally:
            fan.abandon()
        return answers

    def catch_up(self, *, weights: bool = False) -> None:
        """Waits for the pipelined writes that nothing holds up."""
        for shard in self.live():
            shard.channel.catch_up(weights=weights)
        self.release()

    def release(self) -> None:
        with contextlib.suppress(Error):
            for writer in list(self.writers):
                writer.release()


def raise_any(calls: Iterable[Call]) -> None:
    for call in calls:
        if call.error is not None:
            raise type(call.error)(*call.error.args)
