"""What a full table of small items takes, and whether memory stays flat as it turns over.

In a fresh process, an actor fills a prioritized table of a million 165 B transitions, 50 at a time, and a learner on
another connection then samples 100 batches and updates their priorities. Bytes an item are the growth of the broker's
resident memory over that. The same is done 20 times more, and resident memory at the end is compared with that after
the first of them, in the broker and in the clients' process.
"""

import functools
from collections.abc import Iterator

import psutil

import tensorbroker as tb
from benchmarks.harness import workloads as w
from benchmarks.harness.figures import Effort, Row, flat
from benchmarks.harness.timing import processes, results
from benchmarks.systems import ours

_TURNOVERS = 20


class Clients:
    def __init__(self, address: str, capacity: int) -> None:
        writer, reader = (tb.connect(address).replay("table", capacity=capacity, alpha=w.ALPHA) for _ in range(2))
        self._actor, self._learner = ours.actor(writer, "small"), ours.learner(reader, "small")
        self._capacity = capacity

    def turn_over(self) -> int:
        """Replaces every item, and returns this process's resident memory."""
        self._actor.warm(self._capacity // w.INSERT_SIZE).drain()
        self._learner.warm(self._capacity // 10_000).drain()
        return psutil.Process().memory_info().rss


def run(effort: Effort) -> Iterator[Row]:
    capacity = effort.pick(w.CAPACITY["small"], quick=10_000)
    with tb.serve() as broker:
        memory = psutil.Process(broker.pid).memory_info
        empty = memory().rss
        with processes([functools.partial(Clients, broker.address, capacity)]) as start:
            readings = [(*results(start("turn_over")), memory().rss) for _ in range(1 + _TURNOVERS)]
    in_clients, in_broker = zip(*readings, strict=True)
    raw = sum(column[0].nbytes for column in w.batches("small")[0].values())
    held, allowed = (in_broker[0] - empty) / capacity, 1.2 * raw + 64
    yield Row(f"a {raw} B item of {capacity:,}", f"{held:.0f} B", f"at most {allowed:.0f} B", held <= allowed)
    yield flat(f"the broker over {_TURNOVERS} turnovers", in_broker[1], in_broker[-1])
    yield flat(f"the clients over {_TURNOVERS} turnovers", in_clients[1], in_clients[-1])
