"""What `reserve` costs for 400 MB, against 1 MB.

A producer process reserves items for a queue of one, and a consumer process pops them and checks a mark at each end;
the time from one item to the next thus covers reserving, putting, getting and releasing, but not filling. The two
sizes take turns, with 500 items each after a warm-up that fills the buffers. New segments are counted over these
streams, and over one of 15 MB items that are filled whole and read page by page.
"""

import itertools
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import tensorbroker as tb
from benchmarks.harness.figures import Effort, Row, spread
from benchmarks.harness.timing import background
from benchmarks.harness.workloads import read_every_page

_SMALL, _VIDEO = 10**6, 15 * 10**6
_TARGET = 2


class Stream(NamedTuple):
    seconds: float  # the median for one item
    new_segments: int


def run(effort: Effort) -> Iterator[Row]:
    size, items = effort.pick((400 * 10**6, 500), quick=(4 * 10**6, 20))
    runs = [(_stream(_SMALL, items), _stream(size, items)) for _ in range(effort.runs)]
    ratios = [large.seconds / small.seconds for small, large in runs]
    small_ms, large_ms = (1000 * statistics.median(s.seconds for s in side) for side in zip(*runs, strict=True))
    yield Row(
        f"hand-over of {size // 10**6} MB over that of 1 MB",
        f"{spread(ratios)}: {large_ms:.2f} ms, {small_ms:.2f} ms",
        f"at most {_TARGET}x",
        statistics.median(ratios) <= _TARGET,
    )
    streams = [*itertools.chain(*runs), _stream(_VIDEO, items, whole=True)]
    created = sum(stream.new_segments for stream in streams)
    yield Row(f"new segments in {len(streams)} steady streams of {items} items", str(created), "0", created == 0)


def _stream(size: int, items: int, *, whole: bool = False) -> Stream:
    with tb.serve() as broker, tb.connect(broker.address) as client:
        queue, marks = client.queue("items", capacity=1), itertools.count()

        def receive() -> float:
            start, item = time.perf_counter(), queue.pop(timeout=60)
            assert item[0] == item[-1] == next(marks), "an item arrived changed or out of turn"
            if whole:
                read_every_page(item)
            del item
            return time.perf_counter() - start

        with background(_produce, queue, size, whole):
            for _ in range(items // 2):
                receive()
            before = client.stats()["broker"]["shm"]["created"]
            assert before, "the stream does not use shared memory"
            seconds = statistics.median(receive() for _ in range(items))
            return Stream(seconds, client.stats()["broker"]["shm"]["created"] - before)


def _produce(queue: tb.Queue, size: int, whole: bool) -> None:
    like = np.empty(size // 8, np.int64)
    for mark in itertools.count():
        with queue.reserve(like) as out:
            if whole or mark < 8:
                out.fill(mark)
            out[0] = out[-1] = mark
        del out
