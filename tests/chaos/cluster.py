"""A broker, a proxy in front of it, and a producer and a consumer for each transport."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import socket
import sys
from typing import NamedTuple

from tensorbroker import _posix
from tests.chaos import items, processes
from tests.proxy import Proxy

LEASE = 2.0

ROLES = [(role, shm) for role in ("producer", "consumer") for shm in (True, False)]


class Worker(NamedTuple):
    process: multiprocessing.Process
    number: int
    activities: list[str]


class Cluster:
    def __init__(self, folder, seed, sabotage, undo):
        _posix.raise_descriptor_limit()  # the proxy holds every socket until it closes
        self._context = multiprocessing.get_context("forkserver")  # a start then costs a fork, and no imports
        self._context.set_forkserver_preload([processes.__name__])
        self.address, pub = (_reserve_address(undo) for _ in range(2))
        self.proxy = undo.enter_context(Proxy(self.address))
        self.audits = self._context.RawValue("q")
        self.broker, self.workers = None, {}
        self._options = {"bind": self.address, "pub": pub, "http": "127.0.0.1:0", "data_dir": folder / "data"}
        self._folder, self._seed, self._sabotage, self._numbers = folder, seed, sabotage, itertools.count(1)
        undo.callback(self._close)

    def start_broker(self):
        """Returns a connection that is readable once the broker serves, or has died."""
        ready, theirs = self._context.Pipe(duplex=False)
        with theirs:
            self.broker = self._start(processes.broker, {**self._options, "lease": LEASE}, self._sabotage, theirs)
        return ready

    def start_worker(self, role, shm):
        number = next(self._numbers)
        arguments = self.proxy.address, shm, self._folder, number, self._seed, self.audits
        writes, reads = [*items.TABLES, "store", "large" if shm else "small"], ["lease", "sample", *items.WEIGHTS]
        process = self._start(getattr(processes, role), *arguments)
        self.workers[role, shm] = Worker(process, number, ["queue", *(writes if role == "producer" else reads)])

    def processes(self):
        return [self.broker, *(worker.process for worker in self.workers.values())]

    def _start(self, target, *arguments):
        process = self._context.Process(target=target, args=arguments, name=target.__name__, daemon=True)
        process.start()
        return process

    def _close(self):
        for worker in self.workers.values():
            kill(worker.process)
        if self.broker is not None:
            self.broker.terminate()  # so that it removes its shared memory
            self.broker.join(10)
            kill(self.broker)


def kill(process):
    process.kill()
    process.join()


@contextlib.contextmanager
def paused(process):
    os.kill(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)


def _reserve_address(undo):
    """A port that stays ours while no broker listens on it."""
    holder = undo.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    address = f"tcp://127.0.0.1:{holder.getsockname()[1]}"
    if sys.platform != "linux":  # only Linux lets a listener share it
        holder.close()
    return address
