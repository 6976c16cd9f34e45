"""The generator's child processes: they get ready, start together, and never outlive their parent."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

import tensorbroker as tb
from tensorbroker._posix import raise_descriptor_limit
from tensorbroker.cli.bench.roles import Measurements

Role = Callable[[], Callable[[], Measurements]]  # Connects, and returns the work to do.


class Processes:
    """The children and the pipes to them, which the command's main thread owns. `close` kills them."""

    def __init__(self) -> None:
        self.measured = Measurements()  # These come from the children that have finished.
        self._processes: list[BaseProcess] = []
        self._working: list[Any] = []  # These are the pipes of the children that have not finished.

    def add(self, role: Role) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_play, args=(role, theirs), daemon=True)
        # The child inherits this, so a terminal's Ctrl-C reaches only the parent, which cleans up.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            process.start()
            self._processes.append(process)
        finally:
            signal.signal(signal.SIGINT, handler)
        theirs.close()
        self._working.append(ours)

    def await_ready(self) -> None:
        for pipe in self._working:
            _receive(pipe)

    def start(self) -> None:
        for pipe in self._working:
            pipe.send(None)

    def collect(self, timeout: float) -> bool:
        """Takes the results that come within the timeout, and says whether all are in. It raises a child's error."""
        for pipe in multiprocessing.connection.wait(self._working, timeout if self._working else 0):
            self.measured += _receive(pipe)
            self._working.remove(pipe)
        return not self._working

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()


def _receive(pipe: Any) -> Any:
    try:
        message = pipe.recv()
    except (EOFError, OSError):
        raise tb.Error("one of the generator's processes died") from None
    if isinstance(message, tb.Error):
        raise message
    return message


def _play(role: Role, pipe: Any) -> None:
    raise_descriptor_limit()
    guard = threading.Thread(target=_die_with_parent, daemon=True)
    guard.start()
    try:
        work = role()
        pipe.send(None)
        pipe.recv()
        pipe.send(work())
    except tb.Error as error:
        pipe.send(error)
    guard.join()  # The connections stay open, so that closing them is no part of what is measured.


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
