"""A client's life across processes: fork, pickle, garbage collection and exit."""

import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

from tensorbroker import _posix
from tensorbroker._errors import Error, Finished, log
from tensorbroker.client import crash
from tensorbroker.client.cluster import Cluster
from tensorbroker.client.connection import Connection, gravest
from tensorbroker.client.exit_hook import ExitHook
from tensorbroker.client.options import Options
from tensorbroker.net.address import STOPPED_HERE
from tensorbroker.protocol import GRACE

_HURRIED = 1.0  # Seconds of flushing for a process that is being interrupted.

_connectors: weakref.WeakSet["Connector"] = weakref.WeakSet()
_unpickled: weakref.WeakValueDictionary[str, "Connector"] = weakref.WeakValueDictionary()
_open_connections: set[Connection] = set()
_leaving: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # These say the goodbyes of clients that nobody holds.
_inherited: list[Connection] = []  # These hold a parent's sockets, which a child must never touch, even to close them.


class Connector:
    """What a handle holds of its client: the options, from which each process makes a connection at its first use.

    With shards, this is the first broker's connector, and `others` are those of the rest. Any thread may use it.
    """

    def __init__(self, options: Options, others: Sequence["Connector"] = ()) -> None:
        self.options, self.others = options, others
        self.closed = False
        self.forget_connection()
        _connectors.add(self)

    def forget_connection(self) -> None:
        self._connection: Connection | None = None
        self._last: Connection | None = None  # A second `close` must wait for this as the first does.
        self._cluster: Cluster | None = None
        self._lock = threading.Lock()

    @property
    def connection(self) -> Connection:
        return self._connection or self._open()

    @property
    def cluster(self) -> Cluster:
        connections = [connector.connection for connector in (self, *self.others)]
        with self._lock:
            self._cluster = self._cluster or Cluster(connections)
            return self._cluster

    @property
    def brokers(self) -> Connection | Cluster:
        """What a `finish` or a `remove` must reach."""
        return self.cluster if self.others else self.connection

    def close(self, timeout: float | None, *, hurried: bool, cause: BaseException | None = None) -> None:
        """Closes every shard's connection, whatever happens, and raises the first failure.

        `cause` is the exception that has ended the client's `with` block.
        """
        began, failures = time.monotonic(), []

        def close_one(connector: Connector) -> None:
            left = None if timeout is None else max(began + timeout - time.monotonic(), 0)
            try:
                connector._close_own(_HURRIED if hurried else left, crash.name_of(cause) or crash.of_process())
            except Error as error:
                failures.append(error)

        with contextlib.ExitStack() as stack:
            for connector in reversed([self, *self.others]):
                stack.callback(close_one, connector)
            if self._cluster and not (hurried or timeout == 0 or self.closed):
                self._cluster.unblock(None if timeout is None else began + timeout)
        if failures:
            raise gravest(failures)

    def _close_own(self, timeout: float | None, error: str | None) -> None:
        with self._lock:
            self._connection, self.closed = None, True
        if (connection := self._last) is not None:
            self._on_drop.detach()
            connection.blame(error)
            try:
                connection.close(timeout)
            finally:
                self._last = None
                _open_connections.discard(connection)

    def _open(self) -> Connection:
        with self._lock:
            if self.closed:
                raise Error("the client is closed")
            if sys.is_finalizing():  # No thread can start any more.
                raise Error("the interpreter is shutting down, so the client cannot connect")
            if self._connection is None:
                connection = Connection(self.options)
                _open_connections.add(connection)
                connection.writes_through = not _exit_hook.arm()
                self._on_drop = weakref.finalize(self, _drop, connection, os.getpid())
                self._on_drop.atexit = False
                self._connection = self._last = connection
            return self._connection

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.options, self.others)


def _restore(options: Options, others: Sequence[Connector]) -> Connector:
    """Handles that were pickled apart still share one connector."""
    found = _unpickled.get(options.token)
    if found is None or found.closed:
        found = _unpickled[options.token] = Connector(options, others)
    return found


def _close_all() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for connection in list(_open_connections):
        connection.blame(crash.of_process())
        try:
            with contextlib.suppress(Finished):
                connection.close(_HURRIED if interrupted or connection.status.url in STOPPED_HERE else None)
        except Error as error:
            log.error("a client that was not closed lost some writes: %s", error)
    for thread in threading.enumerate():
        if thread in _leaving:
            thread.join(2 * GRACE)


def _drop(connection: Connection, pid: int) -> None:
    """Nobody holds the client any more. This is a finalizer, so it only posts, and the I/O thread ends itself."""

    def flushed() -> None:
        _leaving.add(threading.current_thread())
        _open_connections.discard(connection)

    if pid == os.getpid():
        connection.blame(crash.of_process())
        connection.post(lambda: connection.leave_when_flushed(flushed))


def _after_fork() -> None:
    for connection in _open_connections:
        connection.status.stopped = Error("this was opened before a fork; open it again in the child")
    _inherited.extend(_open_connections)
    _open_connections.clear()
    for connector in _connectors:
        connector.forget_connection()


_exit_hook = ExitHook(_close_all)
_posix.around_fork(in_child=_after_fork)
