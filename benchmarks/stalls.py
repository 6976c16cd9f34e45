"""The longest that one piece of heavy work keeps the broker's loop from other clients.

Another process asks for the length of an empty store every 2 ms. A stall is the CPU time that the loop spent during one
such call, so a busy machine does not lengthen it. Each case has a broker of its own, without a journal and with one.
"""

import contextlib
import functools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

import numpy as np
import zmq

import tensorbroker as tb
from benchmarks.harness.figures import Effort, Row, Skipped
from benchmarks.harness.timing import SPAWN, processes, results
from tensorbroker._posix import raise_descriptor_limit
from tensorbroker.wire import header

_TARGET = 0.1
_ZERO = [header.dumps([0, []]), 0, None]  # This is the manifest entry of the value 0.

Work = Iterator[tuple[str, Callable[[], object]]]
"""A case prepares each piece of work, and then yields it with its name to be measured."""


class Probe:
    def __init__(self, address: str, pid: int, began: Event, ended: Event) -> None:
        self._store, self._began, self._ended = tb.connect(address, namespace="probe").store(), began, ended
        self._schedule = Path(f"/proc/{pid}/task/{pid}/schedstat")

    def watch(self) -> float:
        longest = self._ask()
        self._began.set()
        while not self._ended.wait(0.002):
            longest = max(longest, self._ask())
        self._ended.clear()
        return longest

    def _ask(self) -> float:
        before, start = self._loop_seconds(), time.perf_counter()
        len(self._store)
        return min(time.perf_counter() - start, self._loop_seconds() - before)

    def _loop_seconds(self) -> float:
        return int(self._schedule.read_text().split()[0]) / 1e9


class Dealer:
    """A client without threads, so that one process can be thousands, or have hundreds of puts in flight."""

    def __init__(self, context: zmq.Context[Any], address: str, name: str) -> None:
        self._socket, self._asked, self._answered = context.socket(zmq.DEALER), 0, 0
        self._socket.connect(address)
        who = {"client": name, "namespace": "default", "name": name, "host": "here", "pid": 0}
        self._socket.send(header.pack({"op": "hello", "attempt": 1, "patience": 60, "open": [], **who}))
        self._socket.recv()

    def ask(self, requests: list[header.Header]) -> None:
        confirm = list(range(self._answered + 1, self._asked + 1))
        self._answered = self._asked
        for request in requests:
            self._asked += 1
            self._socket.send(header.pack({**request, "id": self._asked, "confirm": confirm}))
            confirm = []
        left = len(requests)
        while left:
            if "error" in (reply := header.unpack(self._socket.recv_multipart()[0])):
                raise RuntimeError(reply["message"])
            left -= 1 + len(reply.get("done", ()))


def run(effort: Effort) -> Iterator[Row]:
    if sys.platform != "linux":
        raise Skipped("it reads the loop's CPU time from Linux's /proc")
    raise_descriptor_limit()
    for case in _sample, _store, _crowd, _tables, _tensors, _long_queue:
        plain, journaled = (dict(_measure(case, effort.pick(1, quick=500), journal)) for journal in (False, True))
        for name, stall in plain.items():
            measured = f"{stall * 1e3:.0f} ms; {journaled[name] * 1e3:.0f} ms with the journal"
            yield Row(name, measured, f"under {_TARGET * 1e3:.0f} ms", max(stall, journaled[name]) < _TARGET)


def _measure(case: Callable[[tb.Client, str, int], Work], shrink: int, journal: bool) -> Iterator[tuple[str, float]]:
    began, ended = SPAWN.Event(), SPAWN.Event()
    with (
        tempfile.TemporaryDirectory() as folder,
        tb.serve(lease=600, data_dir=folder if journal else None) as broker,
        tb.connect(broker.address) as client,
        processes([functools.partial(Probe, broker.address, broker.pid, began, ended)]) as start,
    ):
        for name, work in case(client, broker.address, shrink):
            watching = start("watch")
            began.wait()
            began.clear()
            try:
                work()
                time.sleep(2 / shrink)  # The broker frees and journals some things after it has replied.
            finally:
                ended.set()
            yield name, results(watching)[0]


def _sample(client: tb.Client, address: str, shrink: int) -> Work:
    count = 1_000_000 // shrink
    table = client.replay("t", capacity=count, alpha=0.6)
    table.insert(np.arange(count), np.random.default_rng(0).random(count))
    table.flush()
    yield f"A prioritized sample of {count:,}", lambda: table.sample(count)


def _store(client: tb.Client, address: str, shrink: int) -> Work:
    count, store = 1_000_000 // shrink, client.store()

    def fill() -> None:
        for start in range(0, count, 500):
            store.update({f"episode/{n:09}": 0 for n in range(start, start + 500)})

    yield f"Setting {count:,} keys, with the garbage collection", fill
    yield "Their `items()`", store.items
    yield "Their `clear()`", store.clear


def _fill_queue(context: zmq.Context[Any], address: str, count: int, versions: int) -> None:
    filler = Dealer(context, address, "filler")
    for start in range(0, count, 200):
        numbers = range(start, min(start + 200, count))
        filler.ask([{"op": "queue.put", "name": "q", "values": [_ZERO], "version": 2 + n % versions} for n in numbers])


def _crowd(client: tb.Client, address: str, shrink: int) -> Work:
    count, queue = 3000 // shrink, client.queue("q", capacity=10**6)
    with _context(count + 1) as context:
        _fill_queue(context, address, len(queue) + 7 * count, 1)
        consumers = [Dealer(context, address, str(n)) for n in range(count)]
        for consumer in consumers:
            consumer.ask([{"op": "queue.get", "name": "q", "count": 1}])

        def lose() -> None:
            context.destroy(linger=0)
            while client.stats(limit=0)["namespaces"]["default"]["queue"]["q"]["leased"]:
                time.sleep(0.2)

        yield f"{count:,} consumers lost at once", lose


def _tables(client: tb.Client, address: str, shrink: int) -> Work:
    tables = [client.replay(str(n), capacity=1000, alpha=1) for n in range(5000 // shrink)]
    for table in tables:
        table.insert(np.zeros(1000, np.uint8), np.arange(1000))
    client.stats(limit=0)
    yield f"`inspect` of {len(tables):,} tables", lambda: client._connector.connection.call({"op": "broker.survey"})
    yield "Their `reset()`", client.reset


def _tensors(client: tb.Client, address: str, shrink: int) -> Work:
    weights, model = client.weights("w"), {f"layer.{n}.weight": np.zeros(64, "f4") for n in range(20_000 // shrink)}
    yield (
        f"Three publishes of {len(model):,} tensors",
        lambda: [(weights.publish(model), weights.flush()) for _ in "123"],
    )


def _long_queue(client: tb.Client, address: str, shrink: int) -> Work:
    count, weights = 500_000 // shrink, client.weights("w")
    queue = client.queue("q", capacity=count, weights="w", max_lag=0)
    with _context(1) as context:
        _fill_queue(context, address, len(queue) + count, 2)
    name = f"Publishes that leave, then drop, a `max_lag` queue of {count:,}"
    yield name, lambda: [weights.publish(0) for _ in range(4)]


@contextlib.contextmanager
def _context(sockets: int) -> Iterator[zmq.Context[Any]]:
    context: zmq.Context[Any] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, sockets + 1)
    try:
        yield context
    finally:
        context.destroy(linger=0)
