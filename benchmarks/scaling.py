"""Whether the broker's work follows the data, and not the number of actors.

4 or 1,000 real clients, in four processes, insert equal shares of 50,000 small transitions a second in batches of 50.
Each is subscribed to 70 KB of weights, published every 3 s, and looks for a new version before every insert. The
broker's CPU time is read over 6 s after a warm-up, the two crowds taking turns, and then over 21 s, which is two rounds
of heartbeats, in which the 1,000 stay connected and idle.
"""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import tensorbroker as tb
from benchmarks.harness import workloads as w
from benchmarks.harness.figures import Effort, Row, spread
from benchmarks.harness.timing import processes, results
from tensorbroker._posix import raise_descriptor_limit
from tensorbroker.cli.bench.plan import paced

_FEW = _PROCESSES = 4
_RATE = 50_000
_PUBLISH_SECONDS = 3
_TARGET_RATIO, _TARGET_IDLE = 1.3, 0.03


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
        beats = paced(time.monotonic(), seconds, _PROCESSES * w.INSERT_SIZE / _RATE, self._phase)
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


def run(effort: Effort) -> Iterator[Row]:
    many, busy_seconds, idle_seconds = effort.pick((1000, 6, 21), quick=(20, 0.5, 0.5))
    runs = []
    for index in range(effort.runs):
        with _crowd(_FEW, busy_seconds) as crowd:
            few = crowd.busy(busy_seconds)
        with _crowd(many, busy_seconds) as crowd:
            runs.append((few, crowd.busy(busy_seconds)))
            if index == 0:
                idle = crowd.idle(idle_seconds).cores
    ratios = [large.microseconds_per_item / small.microseconds_per_item for small, large in runs]
    costs = [statistics.median(usage.microseconds_per_item for usage in side) for side in zip(*runs, strict=True)]
    slowest = min(usage.rate for usage in itertools.chain(*runs))
    yield Row("the lowest rate of any run", f"{slowest:,.0f}/s", f"{_RATE:,}/s, within 5%", slowest >= 0.95 * _RATE)
    yield Row(
        f"broker CPU for an item, {many:,} actors over {_FEW}",
        f"{spread(ratios)}: {costs[1]:.2f} µs, {costs[0]:.2f} µs",
        f"at most {_TARGET_RATIO}x",
        statistics.median(ratios) <= _TARGET_RATIO,
    )
    yield Row(f"broker CPU, {many:,} idle", f"{idle:.2%} of a core", f"under {_TARGET_IDLE:.0%}", idle < _TARGET_IDLE)


@contextlib.contextmanager
def _crowd(actors: int, busy_seconds: float) -> Iterator[Crowd]:
    with tb.serve() as broker, tb.connect(broker.address) as client:
        len(client.replay("table", capacity=_RATE, alpha=w.ALPHA))
        client.weights("policy").publish(_model())
        makers = [functools.partial(Actors, broker.address, actors // _PROCESSES, n) for n in range(_PROCESSES)]
        with processes(makers) as start:
            crowd = Crowd(client, start)
            crowd.busy(busy_seconds / 4)  # fills the table, so that no page is touched for the first time later
            yield crowd
