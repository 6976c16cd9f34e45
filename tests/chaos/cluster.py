"""The brokers, any relay, the proxies in front of them, and a producer and a consumer for each transport."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import socket
import sys
from typing import NamedTuple

from tensorbroker import _posix
from tensorbroker.server.auth import Keyring
from tests.chaos import items, processes
from tests.chaos.member import Member
from tests.proxy import Proxy

LEASE = 2.0

ROLES = [(role, shm) for role in ("producer", "consumer") for shm in (True, False)]

_KERNELS = "tensorbroker.core.replay.kernels"  # It takes seconds to import, and is passed over if Numba is missing.


class Scenario(NamedTuple):
    shards: int = 1
    relay: bool = False
    keys: bool = False
    rewinds: bool = False  # These are resets, and restores from an older copy.


SCENARIOS = {"single": Scenario(), "combined": Scenario(shards=2, relay=True, keys=True, rewinds=True)}


class Worker(NamedTuple):
    process: multiprocessing.Process
    number: int
    activities: list[str]


class Server:
    """A broker or a relay, which keeps its addresses across its processes."""

    def __init__(self, kind, options, undo):
        self.kind, self.address, self.process = kind, _reserve_address(undo), None
        self.options = {"bind": self.address, "pub": _reserve_address(undo), "http": "127.0.0.1:0", **options}


class Cluster:
    def __init__(self, folder, scenario, seed, sabotage, undo):
        _posix.raise_descriptor_limit()  # the proxy holds every socket until it closes
        self._context = multiprocessing.get_context("forkserver")  # a start then costs a fork, and no imports
        self._context.set_forkserver_preload([processes.__name__, _KERNELS])
        self._folder, self._scenario, self._seed, self._sabotage, self._undo = folder, scenario, seed, sabotage, undo
        self.audits, self.era = self._context.RawValue("q"), self._context.RawValue("q")
        self.data, self.proxies, self.workers, self._numbers = folder / "data", [], {}, itertools.count()
        self._key = Keyring(folder / "keys").create() if scenario.keys else None
        common = {"lease": LEASE, "keys": folder / "keys" if scenario.keys else None}
        self.shards = [
            Server("broker", {**common, "data_dir": self.data / str(index)}, undo) for index in range(scenario.shards)
        ]
        self.servers = list(self.shards)
        self.routes = [list(map(self._proxy_to, self.shards))]  # Each has one proxy for each shard.
        if scenario.relay:
            upstream = {"upstream": self._proxy_to(self.shards[0]).address, "upstream_key": self._key}
            self.servers.append(Server("relay", common | upstream, undo))
            self.routes.append(list(map(self._proxy_to, [self.servers[-1], *self.shards[1:]])))
        if scenario.rewinds:  # Resets go this way, on which the last shard can be made to hear of one late.
            self.lopsided = [*self.shards[:-1], undo.enter_context(Proxy(self.shards[-1].address))]
        undo.callback(self._close)

    def join(self, route, shm):
        """A client in this process. Its route is of proxies, or of the shards themselves."""
        return contextlib.closing(Member(*self._joining(route, shm, next(self._numbers))))

    def start_server(self, server):
        """Returns a connection that is readable once the server serves, or has died."""
        ready, theirs = self._context.Pipe(duplex=False)
        with theirs:
            server.process = self._start(server.kind, processes.server, server.options, self._sabotage, theirs)
        return ready

    def start_worker(self, role, shm):
        number = next(self._numbers)
        joining = self._joining(self.routes[number % len(self.routes)], shm, number)
        writes, reads = [*items.TABLES, "store", "large" if shm else "small"], ["lease", "sample", *items.WEIGHTS]
        reads += ["batches"] if self._scenario.rewinds else []
        process = self._start(role, getattr(processes, role), joining, shm, self._scenario, self._seed, self.audits)
        self.workers[role, shm] = Worker(process, number, ["queue", *(writes if role == "producer" else reads)])

    def start_backup(self, path, route):
        flags = ["--connect", ",".join(hop.address for hop in route), *(["--key", str(self._key)] if self._key else [])]
        process = self._start("backup", processes.backup, str(path), *flags)
        self._undo.callback(kill, process)
        return process

    def consumers(self):
        return [worker for (role, _), worker in self.workers.items() if role == "consumer"]

    def processes(self):
        return [each.process for each in (*self.servers, *self.workers.values())]

    def _joining(self, route, shm, number):
        return [hop.address for hop in route], self._key, shm, self._folder, number, self.era

    def _proxy_to(self, server):
        self.proxies.append(self._undo.enter_context(Proxy(server.address)))
        return self.proxies[-1]

    def _start(self, name, target, *arguments):
        process = self._context.Process(target=target, args=arguments, name=name, daemon=True)
        process.start()
        return process

    def _close(self):
        for worker in self.workers.values():
            kill(worker.process)
        for process in filter(None, (server.process for server in reversed(self.servers))):
            process.terminate()  # so that it removes its shared memory
            process.join(10)
            kill(process)


@contextlib.contextmanager
def cut_off(proxies):
    """Nothing passes these proxies within the block, and what they held is lost."""
    for proxy in proxies:
        proxy.stall()
    yield
    for proxy in proxies:
        proxy.cut()
        proxy.resume()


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
