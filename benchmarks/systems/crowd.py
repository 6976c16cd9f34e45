"""The broker and the actors of `benchmarks.scaling`, in whichever version of tensorbroker is first on the path.

The workload is the number of actors. "1000+21" also leaves them idle for 21 s afterwards.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import tensorbroker as tb
from benchmarks import systems
from benchmarks.harness import workloads as w
from benchmarks.harness.timing import processes, results
from tensorbroker._posix import raise_descriptor_limit
from tensorbroker.cli.bench.plan import paced

_PROCESSES = 4
RATE = 50_000
_PUBLISH_SECONDS = 3


def _model() -> w.Batch:
    return {"hidden": np.ones((128, 128), np.float32), "rest": np.ones(1152, np.float32)}


class Actors:
    """One process's clients, which take turns to insert."""

    def __init__(self, address: str, count: int, process: int) -> None:
        raise_descriptor_limit()
        clients = [tb.connect(address) for _ in range(count)]
        self._actors = [(c.replay("table"), c.weights("policy").subscribe(), _model()) for c in clients]
        self._batch, self._priorities = w.batches("small")[0], w.priorities(w.INSERT_SIZE)
        self._phase = process / _PROCESSES
        for replay, subscriber, model in self._actors:
            subscriber.load_into(model, wait=True)
            replay.insert(self._batch, self._priorities)
            replay.flush()

    def insert(self, seconds: float) -> None:
        beats = paced(time.monotonic(), seconds, _PROCESSES * w.INSERT_SIZE / RATE, self._phase)
        for _, (replay, subscriber, model) in zip(beats, itertools.cycle(self._actors)):
            subscriber.load_into(model)
            replay.insert(self._batch, self._priorities)
        for replay, _, _ in self._actors:
            replay.flush()


class Usage(NamedTuple):
    cores: float
    rate: float

    @property
    def microseconds_per_item(self) -> float:
        return 1e6 * self.cores / self.rate


class Crowd(NamedTuple):
    client: tb.Client
    start: Callable[..., Any]

    def busy(self, seconds: float) -> Usage:
        def work() -> None:
            inserting = self.start("insert", seconds)
            for _ in paced(time.monotonic(), seconds, min(_PUBLISH_SECONDS, seconds), phase=0.1):
                self.client.weights("policy").publish(_model())
            results(inserting)

        return self._during(work)

    def idle(self, seconds: float) -> Usage:
        return self._during(lambda: time.sleep(seconds))

    def _during(self, work: Callable[[], None]) -> Usage:
        before = self._reading()
        work()
        seconds, cpu, items = self._reading() - before
        return Usage(cpu / seconds, items / seconds)

    def _reading(self) -> w.Array:
        stats = self.client.stats()
        (namespace,) = stats["namespaces"].values()
        return np.array([time.monotonic(), stats["broker"]["cpu_seconds"], namespace["replay"]["table"]["inserts"]])


def measure(workload: str, seconds: float) -> systems.Rates:
    actors, _, idle_seconds = workload.partition("+")
    with _crowd(int(actors), seconds) as crowd:
        busy = crowd.busy(seconds)
        figures = {"rate": busy.rate, "cost": busy.microseconds_per_item}
        if idle_seconds:
            figures["idle"] = crowd.idle(float(idle_seconds)).cores
    return figures


@contextlib.contextmanager
def _crowd(actors: int, busy_seconds: float) -> Iterator[Crowd]:
    with tb.serve() as broker, tb.connect(broker.address) as client:
        len(client.replay("table", capacity=RATE, alpha=w.ALPHA))
        client.weights("policy").publish(_model())
        makers = [functools.partial(Actors, broker.address, actors // _PROCESSES, n) for n in range(_PROCESSES)]
        with processes(makers) as start:
            crowd = Crowd(client, start)
            crowd.busy(busy_seconds / 4)  # fills the table, so that no page is touched for the first time later
            yield crowd


if __name__ == "__main__":
    systems.main(measure)
