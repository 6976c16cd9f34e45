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
from tensorbroker.client.connection import Channel
from tensorbroker.client.options import Options
from tensorbroker.net.address import STOPPED_HERE

log = logging.getLogger("tensorbroker")

_HURRIED = 1.0  # seconds of flushing for a process that is being interrupted

_connections: weakref.WeakSet["Connection"] = weakref.WeakSet()
_unpickled: weakref.WeakValueDictionary[str, "Connection"] = weakref.WeakValueDictionary()
_open_channels: set[Channel] = set()
_exit_hook: Any = None
_inherited: list[Channel] = []  # a parent's sockets, which a child must never touch, even to close them


class Connection:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.closed = False
        self._channel: Channel | None = None
        self._lock = threading.Lock()
        _connections.add(self)

    @property
    def channel(self) -> Channel:
        return self._channel or self._open()

    def close(self, timeout: float | None, *, hurried: bool = False) -> None:
        with self._lock:
            channel, self._channel, self.closed = self._channel, None, True
        if channel is not None:
            self._on_drop.detach()
            _open_channels.discard(channel)
            _shut(channel, _HURRIED if hurried else timeout)

    def _open(self) -> Channel:
        with self._lock:
            if self.closed:
                raise Error("the client is closed")
            if self._channel is None:
                channel = Channel(self.options)
                _open_channels.add(channel)
                _arm_exit()
                self._on_drop = weakref.finalize(self, _drop, channel, os.getpid())
                self._on_drop.atexit = False
                self._channel = channel
            return self._channel

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.options,)


def _restore(options: Options) -> Connection:
    """Handles that were pickled apart still share one connection."""
    found = _unpickled.get(options.token)
    if found is None or found.closed:
        found = _unpickled[options.token] = Connection(options)
    return found


def _shut(channel: Channel, timeout: float | None) -> None:
    """Flushes every pipeline, raises the first failure, and ends the I/O thread whatever happens."""
    failures = []
    deadline = None if timeout is None else time.monotonic() + timeout
    try:
        for pipeline in channel.pipelines:
            try:
                _drain(channel, pipeline, deadline)
            except Error as error:
                failures.append(error)
    finally:
        channel.closing, streams = True, list(channel.streams)
        for stream in streams:
            stream.close(consumed=False)
        channel.link.post(channel.link.leave)
        channel.link.ring()
        channel.link.thread.join()
        for stream in streams:
            stream.join()
    if failures:
        raise failures[0]


def _drain(channel: Channel, pipeline: Background, deadline: float | None) -> None:
    """Without a deadline, it goes on for as long as the broker takes something within the connection's timeout."""
    while True:
        before = pipeline.settled
        try:
            return channel.flush(pipeline, deadline or time.monotonic() + 1.5 * channel.link.pulse.patience + 1)
        except Timeout:
            if deadline is not None or pipeline.settled == before:
                raise


def _arm_exit(_: object = None) -> None:
    """multiprocessing runs its finalizers at the exit of the main process and of its children, which skip atexit."""
    global _exit_hook
    if _exit_hook is None or not _exit_hook.still_active():
        _exit_hook = multiprocessing.util.Finalize(None, _shut_all, exitpriority=100)


def _shut_all() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for channel in list(_open_channels):
        try:
            hopeless = channel.link.options.address.url() in STOPPED_HERE
            with contextlib.suppress(Finished):
                _shut(channel, _HURRIED if interrupted or hopeless else None)
        except Error as error:
            log.error("a client that was not closed lost some writes: %s", error)


def _drop(channel: Channel, pid: int) -> None:
    """Nobody holds the client any more. This is a finalizer, so it only posts, and the I/O thread ends itself."""

    def leave_when_flushed() -> None:
        if any(pipeline.settled < pipeline.taken for pipeline in channel.pipelines):
            channel.link.later(time.monotonic() + 0.1, leave_when_flushed)
            return
        for pipeline in channel.pipelines:
            if pipeline.failure is not None and not isinstance(pipeline.failure, Finished):
                log.error("a client that was not closed lost some writes: %s", pipeline.failure)
        _open_channels.discard(channel)
        channel.link.leave()

    if pid == os.getpid():
        channel.link.post(leave_when_flushed)


def _after_fork() -> None:
    global _exit_hook
    for channel in _open_channels:
        channel.link.stopped = Error("this was opened before a fork; open it again in the child")
    _inherited.extend(_open_channels)
    _open_channels.clear()
    _exit_hook = None
    for connection in _connections:
        connection._channel, connection._lock = None, threading.Lock()


_posix.around_fork(in_child=_after_fork)
multiprocessing.util.register_after_fork(_arm_exit, _arm_exit)  # a forkserver child clears them after its imports
