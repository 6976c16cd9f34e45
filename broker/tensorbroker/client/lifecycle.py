"""A client's life across processes: fork, pickle, garbage collection and exit.

A connection is only its options and, in each process that uses it, a channel made on first use.
"""

import contextlib
import logging
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from typing import Any

from tensorbroker import _posix
from tensorbroker._errors import Error, Finished, Timeout
from tensorbroker.client.background import Background
from tensorbroker.client.connection import Connection
from tensorbroker.client.options import Options
from tensorbroker.net.address import STOPPED_HERE

log = logging.getLogger("tensorbroker")

_HURRIED = 1.0  # seconds of flushing for a process that is being interrupted

_connectors: weakref.WeakSet["Connector"] = weakref.WeakSet()
_unpickled: weakref.WeakValueDictionary[str, "Connector"] = weakref.WeakValueDictionary()
_open_connections: set[Connection] = set()
_exit_hook: Any = None
_inherited: list[Connection] = []  # a parent's sockets, which a child must never touch, even to close them


class Connector:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.closed = False
        self._connection: Connection | None = None
        self._lock = threading.Lock()
        _connectors.add(self)

    @property
    def connection(self) -> Connection:
        return self._connection or self._open()

    def close(self, timeout: float | None, *, hurried: bool = False) -> None:
        with self._lock:
            connection, self._connection, self.closed = self._connection, None, True
        if connection is not None:
            self._on_drop.detach()
            _open_connections.discard(connection)
            _shut(connection, _HURRIED if hurried else timeout)

    def _open(self) -> Connection:
        with self._lock:
            if self.closed:
                raise Error("the client is closed")
            if self._connection is None:
                connection = Connection(self.options)
                _open_connections.add(connection)
                _arm_exit()
                self._on_drop = weakref.finalize(self, _drop, connection, os.getpid())
                self._on_drop.atexit = False
                self._connection = connection
            return self._connection

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.options,)


def _restore(options: Options) -> Connector:
    """Handles that were pickled apart still share one connection."""
    found = _unpickled.get(options.token)
    if found is None or found.closed:
        found = _unpickled[options.token] = Connector(options)
    return found


def _shut(connection: Connection, timeout: float | None) -> None:
    """Flushes every pipeline, raises the first failure, and ends the I/O thread whatever happens."""
    failures = []
    deadline = None if timeout is None else time.monotonic() + timeout
    try:
        for batcher in connection.batchers:
            try:
                _drain(connection, batcher, deadline)
            except Error as error:
                failures.append(error)
    finally:
        connection.closing, streams = True, list(connection.streams)
        for stream in streams:
            stream.close(consumed=False)
        connection.io.post(connection.io.leave)
        connection.io.ring()
        connection.io.thread.join()
        for stream in streams:
            stream.join()
    if failures:
        raise failures[0]


def _drain(connection: Connection, batcher: Background, deadline: float | None) -> None:
    """Without a deadline, it goes on for as long as the broker takes something within the connection's timeout."""
    while True:
        before = batcher.settled
        try:
            return connection.flush(batcher, deadline or time.monotonic() + 1.5 * connection.io.heartbeat.patience + 1)
        except Timeout:
            if deadline is not None or batcher.settled == before:
                raise


def _arm_exit(_: object = None) -> None:
    """multiprocessing runs its finalizers at the exit of the main process and of its children, which skip atexit."""
    global _exit_hook
    if _exit_hook is None or not _exit_hook.still_active():
        _exit_hook = multiprocessing.util.Finalize(None, _shut_all, exitpriority=100)


def _shut_all() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for connection in list(_open_connections):
        try:
            hopeless = connection.io.options.address.url() in STOPPED_HERE
            with contextlib.suppress(Finished):
                _shut(connection, _HURRIED if interrupted or hopeless else None)
        except Error as error:
            log.error("a client that was not closed lost some writes: %s", error)


def _drop(connection: Connection, pid: int) -> None:
    """Nobody holds the client any more. This is a finalizer, so it only posts, and the I/O thread ends itself."""

    def leave_when_flushed() -> None:
        if any(batcher.settled < batcher.taken for batcher in connection.batchers):
            connection.io.later(time.monotonic() + 0.1, leave_when_flushed)
            return
        for batcher in connection.batchers:
            if batcher.failure is not None and not isinstance(batcher.failure, Finished):
                log.error("a client that was not closed lost some writes: %s", batcher.failure)
        _open_connections.discard(connection)
        connection.io.leave()

    if pid == os.getpid():
        connection.io.post(leave_when_flushed)


def _after_fork() -> None:
    global _exit_hook
    for connection in _open_connections:
        connection.io.stopped = Error("this was opened before a fork; open it again in the child")
    _inherited.extend(_open_connections)
    _open_connections.clear()
    _exit_hook = None
    for connector in _connectors:
        connector._connection, connector._lock = None, threading.Lock()


_posix.around_fork(in_child=_after_fork)
multiprocessing.util.register_after_fork(_arm_exit, _arm_exit)  # a forkserver child clears them after its imports
