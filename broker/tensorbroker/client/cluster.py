"""One process's connections to a client's shards: which of them answer, and calls that go to several at once."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from tensorbroker._errors import Error, Timeout, Unavailable, fresh, log
from tensorbroker.client.condition import Condition
from tensorbroker.client.connection import Connection, removal
from tensorbroker.protocol import CHORE, GRACE, Call
from tensorbroker.protocol.settings import describe_place

TICK = 0.05  # Seconds between looks at whether a shard that is being waited for has gone down.
_SILENCE = 3.0  # Seconds without an answer, after which a shard whose socket is open counts as down.


class Shard:
    def __init__(self, index: int, connection: Connection) -> None:
        self.index, self.connection, self.status = index, connection, connection.status
        self._down = threading.Lock()  # It is held during an outage, so that only one thread logs each change.

    def __str__(self) -> str:
        return f"{describe_place(self.connection.options.shard)}, at {self.status.url},"

    def is_up(self) -> bool:
        """Warns when the answer changes. Raises if the broker has never let this client in, which is no outage."""
        status = self.status
        if status.stopped:
            return False
        if status.epoch is None and (refusal := status.refusal):
            raise fresh(refusal)
        self.connection.probe()
        hung_up = status.epoch is not None and not status.online
        if hung_up or status.silence(time.monotonic()) > min(_SILENCE, status.patience):
            if self._down.acquire(blocking=False):
                log.warning("%s is down: replay goes on without it", self)
            return False
        if self._down.locked() and status.online:
            with contextlib.suppress(RuntimeError):  # Another thread has released it first.
                self._down.release()
                log.warning("%s is back", self)
        return True


class ScatterGather:
    """A call to each of several shards. Their I/O threads empty `pending`, and the last of them runs `notify`."""

    def __init__(self, calls: Mapping[Shard, Call], notify: Callable[[], None]) -> None:
        self.began = time.monotonic()
        self.pending = dict(calls)
        self._calls, self._notify = dict(calls), notify
        for shard, call in calls.items():
            call.on_done = functools.partial(self._ended, shard, call.on_done)
            shard.connection.post(call)

    def answers(self, live: Collection[Shard]) -> dict[Shard, Call] | None:
        """The calls that a broker answered, or None while a live shard has yet to. It gives up on the other shards."""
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
    """Any thread may call these methods."""

    def __init__(self, connections: Sequence[Connection]) -> None:
        self.shards = [Shard(index, connection) for index, connection in enumerate(connections)]
        self.first = connections[0]

    def live(self) -> list[Shard]:
        return [shard for shard in self.shards if shard.is_up()]

    def outage(self, since: float) -> Error:
        """The error of a call that began at that time, when no shard is up. It is a `Timeout` while there is hope."""
        status, now = self.first.status, time.monotonic()
        if stopped := status.stopped:
            return fresh(stopped)
        silence = min(shard.status.silence(now) for shard in self.shards)
        kind = Unavailable if min(silence, now - since) > status.patience else Timeout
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
                    if shard.status.silence(now) > GRACE:
                        raise Timeout(shard.status.describe_silence())
                done.wait(lambda: not scatter.pending, TICK)
        finally:
            scatter.abandon()
        return answers

    def ask_live(self, make: Callable[[Shard], Call], deadline: float | None) -> dict[Shard, Call]:
        """Asks every shard that is up, until at least one has answered."""
        while not (answers := self.ask({shard: make(shard) for shard in self.await_live(deadline)}, deadline)):
            pass
        return answers

    def catch_up(self, deadline: float | None, *, slow: bool = False) -> None:
        """Waits for the background writes that nothing holds up."""
        for shard in self.live():
            shard.connection.catch_up(deadline, slow=slow)
        self.unblock(deadline)

    def unblock(self, deadline: float | None) -> None:
        with contextlib.suppress(Error):
            for writer in self.first.writers():
                writer.unblock(deadline)

    def finish(self, deadline: float | None) -> None:
        """One finished shard is enough to stop writers and learners, so any that is down is told but not awaited."""
        self.catch_up(deadline, slow=True)
        answers = self.ask_live(lambda _: Call({"op": "namespace.finish"}), deadline)
        for shard in self.shards:
            if shard not in answers:
                shard.connection.post(Call({"op": "namespace.finish"}, lane=CHORE))
        raise_any(answers.values())

    def remove(self, kind: str | None, name: str, deadline: float | None) -> None:
        """A reset or a deletion must reach every shard, or old items would come back with the one that it missed.

        It goes in order, because a client that finds a table on the first shard creates it on the others.
        """
        self.catch_up(deadline, slow=kind is None)
        live, failures = self.live(), list[Error]()
        for shard in sorted(self.shards, key=lambda shard: shard not in live):
            try:
                shard.connection.call(removal(kind, name), deadline=deadline)
            except Error as error:
                failures.append(error)
                if isinstance(error, Unavailable):  # One wait of the connection's timeout is enough.
                    deadline = time.monotonic()
        if failures:
            raise failures[0]
        for shard in self.shards:
            for writer in shard.connection.writers(kind, name):
                writer.forgive_finish()


def raise_any(calls: Iterable[Call], *, unless: type[Error] | tuple[()] = ()) -> None:
    for call in calls:
        if call.error is not None and not isinstance(call.error, unless):
            raise fresh(call.error)
