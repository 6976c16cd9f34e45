"""Whether the broker's cost for an item stays put when one thing grows tenfold.

The base is 4 actors and one prioritized table of 100,000 items, each of five fields of 40 B. Over TCP, the actors
insert equal shares of 50,000 items a second in batches of 50 for 2 s, into tables that are already full. A learner then
samples 512 and updates their priorities, from each table in turn, for 1 s. The cost is the broker's CPU time. Ten
tables share the capacity. Fifty fields are measured twice: with the item's bytes kept, and with each field's bytes
kept, where the cost is that of one field. Every run measures the base too, and ratios are taken within a run.
"""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

import tensorbroker as tb
from benchmarks.harness import workloads as w
from benchmarks.harness.figures import Effort, Row, spread
from benchmarks.harness.timing import processes, results
from tensorbroker.cli.bench.plan import paced

_PROCESSES, _RATE, _FILL_SIZE = 4, 50_000, 5000
_TARGET = 1.3


class Shape(NamedTuple):
    capacity: int = 100_000
    actors: int = 4
    tables: int = 1
    fields: int = 5
    width: int = 10  # of a field, in float32
    units: int = 1  # what an item's cost is divided by

    def batch(self, size: int) -> w.Batch:
        return {f"field{index}": np.ones((size, self.width), np.float32) for index in range(self.fields)}

    def open(self, client: tb.Client) -> list[tb.Replay]:
        settings = {"capacity": self.capacity // self.tables, "alpha": w.ALPHA}
        return [client.replay(f"table{index}", **settings) for index in range(self.tables)]


_SHAPES = {
    "base": Shape(),
    "the capacity": Shape(capacity=1_000_000),
    "the actors": Shape(actors=40),
    "the tables": Shape(tables=10),
    "the fields, at equal bytes": Shape(fields=50, width=1),
    "the fields, for each field": Shape(fields=50, units=10),
}


class Actors:
    """One process's clients, which take turns to insert."""

    def __init__(self, address: str, shape: Shape, process: int) -> None:
        clients = [tb.connect(address, shm=False) for _ in range(shape.actors // _PROCESSES)]
        self._tables = [table for client in clients for table in shape.open(client)]
        self._batch, self._phase = shape.batch(w.INSERT_SIZE), process / _PROCESSES
        self._insert(self._tables)

    def insert(self, seconds: float) -> int:
        beats = paced(time.monotonic(), seconds, _PROCESSES * w.INSERT_SIZE / _RATE, self._phase)
        return self._insert(table for _, table in zip(beats, itertools.cycle(self._tables)))

    def _insert(self, turns: Iterable[tb.Replay]) -> int:
        items, priorities = 0, w.priorities(w.INSERT_SIZE)
        for table in turns:
            table.insert(self._batch, priorities)
            items += w.INSERT_SIZE
        for table in self._tables:
            table.flush()
        return items


def run(effort: Effort) -> Iterator[Row]:
    runs = [{name: _costs(shape, effort) for name, shape in _SHAPES.items()} for _ in range(effort.runs)]
    for side, name in itertools.product(("insert", "sample"), list(_SHAPES)[1:]):
        ratios = [costs[name][side] / costs["base"][side] for costs in runs]
        grown, base = (statistics.median(costs[shape][side] for costs in runs) for shape in (name, "base"))
        measured, met = f"{spread(ratios)}: {grown:.2f} µs, {base:.2f} µs", statistics.median(ratios) <= _TARGET
        yield Row(f"{side}s, with ten times {name}", measured, f"at most {_TARGET}x", met)


def _costs(shape: Shape, effort: Effort) -> dict[str, float]:
    """Microseconds of the broker's CPU for an item."""
    shape, seconds = shape._replace(capacity=shape.capacity // effort.pick(1, quick=20)), effort.pick(1, quick=0.1)
    with tb.serve() as broker, tb.connect(broker.address, shm=False) as client:

        def cost(work: Callable[[], int]) -> float:
            before, items = client.stats()["broker"]["cpu_seconds"], work()
            return 1e6 * (client.stats()["broker"]["cpu_seconds"] - before) / items / shape.units

        tables, filling = shape.open(client), shape.batch(_FILL_SIZE)
        for table in tables:
            for _ in range(0, shape.capacity // shape.tables, _FILL_SIZE):
                table.insert(filling, w.priorities(_FILL_SIZE))
            table.flush()
        with processes([functools.partial(Actors, broker.address, shape, n) for n in range(_PROCESSES)]) as start:
            insert = cost(lambda: sum(results(start("insert", 2 * seconds))))
            return {"insert": insert, "sample": cost(lambda: _learn(tables, seconds))}


def _learn(tables: list[tb.Replay], seconds: float) -> int:
    items, priorities, end = 0, w.priorities(w.SAMPLE_SIZE), time.monotonic() + seconds
    while time.monotonic() < end:
        for table in tables:
            table.update_priorities(table.sample(w.SAMPLE_SIZE, beta=w.BETA).ids, priorities)
            items += w.SAMPLE_SIZE
    for table in tables:
        table.flush()
    return items
