"""Whether a model of 2 GB holds anyone up.

It is published once for each run, over shared memory and over TCP, and loaded by four subscriber processes. Meanwhile
another client inserts 50 small items and flushes, every millisecond; its wait covers both calls. `publish` is timed
beside a plain copy of the model into new memory. A subscriber's extra memory is the peak growth of what it alone has
resident, read every 20 ms. To fit in 24 GB, the four load into the same pages, but for the tensor that holds the
version.
"""

import concurrent.futures
import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import psutil

import tensorbroker as tb
from benchmarks.harness import workloads as w
from benchmarks.harness.figures import Effort, Row, Skipped
from benchmarks.harness.timing import SPAWN, processes, results

_SUBSCRIBERS, _TENSORS = 4, 50
_TARGET_WAIT, _TARGET_EXTRA = 0.1, 1.1
_COPIES = 9  # the source, its snapshot, two versions in the broker, the targets, and one in each subscriber
_LAST_BYTES = 500e6
_PATIENCE = 300


class Outcome(NamedTuple):
    waits: list[float]
    publishes: list[float]
    deliveries: list[float]
    extra: int


class Bystander:
    def __init__(self, address: str, shm: bool, done: Any) -> None:
        self._replay = tb.connect(address, shm=shm).replay("table", capacity=10_000, alpha=w.ALPHA)
        self._batch, self._done = w.batches("small")[0], done
        self._insert()

    def waits(self) -> list[float]:
        waits = [self._insert()]
        while not self._done.wait(0.001):
            waits.append(self._insert())
        return waits

    def _insert(self) -> float:
        started = time.perf_counter()
        self._replay.insert(self._batch)
        self._replay.flush()
        return time.perf_counter() - started


class Subscriber:
    def __init__(self, address: str, shm: bool, pages: Any) -> None:
        self._subscriber, self._model = tb.connect(address, shm=shm).weights("policy").subscribe(), _model(pages)
        for tensor in self._model.values():
            w.read_every_page(tensor)

    def pid(self) -> int:
        return psutil.Process().pid

    def load(self) -> None:
        assert self._subscriber.load_into(self._model, wait=True, timeout=_PATIENCE) == self._model[w.STAMP][0]


def run(effort: Effort) -> Iterator[Row]:
    size = effort.pick(2 * 10**9, quick=20 * 10**6)
    if not psutil.LINUX or psutil.virtual_memory().available < _COPIES * size + _LAST_BYTES:
        raise Skipped(f"it needs Linux, and {(_COPIES * size + _LAST_BYTES) / 1e9:.1f} GB of free memory")
    source, pages = np.arange(size // 4, dtype=np.float32), SPAWN.RawArray("f", size // 4)
    copy = statistics.median(_time_copy(_model(source)) for _ in range(effort.runs))
    for route, shm in ("shared memory", True), ("TCP", False):
        waits, publishes, deliveries, extra = _send(source, pages, shm, effort.runs)
        yield Row(
            f"{route}: longest wait of another client's insert",
            f"{max(waits) * 1e3:.0f} ms; the median of {len(waits):,} is {statistics.median(waits) * 1e3:.1f} ms",
            f"at most {_TARGET_WAIT * 1e3:.0f} ms",
            max(waits) <= _TARGET_WAIT,
        )
        yield Row(f"{route}: publish of {size / 1e9:g} GB", f"{_listed(publishes)}; a plain copy takes {copy:.2f} s")
        yield Row(f"{route}: until all {_SUBSCRIBERS} have loaded it", _listed(deliveries))
        yield Row(
            f"{route}: a subscriber's extra memory",
            f"{extra / size:.2f}x the model",
            f"one copy: at most {_TARGET_EXTRA}x",
            extra / size <= _TARGET_EXTRA,
        )


def _send(source: w.Array, pages: Any, shm: bool, versions: int) -> Outcome:
    model, done, publishes, deliveries, extra = _model(source), SPAWN.Event(), [], [], 0
    with (
        tb.serve() as broker,
        tb.connect(broker.address, shm=shm) as client,
        processes([functools.partial(Subscriber, broker.address, shm, pages)] * _SUBSCRIBERS) as subscribers,
        processes([functools.partial(Bystander, broker.address, shm, done)]) as bystander,
    ):
        idle = {process: _private(process) for process in map(psutil.Process, results(subscribers("pid")))}
        source += 4096  # so that nothing left in the targets matches
        waits = bystander("waits")
        try:
            for version in range(1, versions + 1):
                model[w.STAMP][0], loads, started = version, subscribers("load"), time.perf_counter()
                client.weights("policy").publish(model, version=version)
                publishes.append(time.perf_counter() - started)
                while concurrent.futures.wait(loads, 0.02).not_done:
                    extra = max(extra, _growth(idle))
                deliveries.append(time.perf_counter() - started)
                results(loads)
        finally:
            done.set()
        assert all(map(np.array_equal, _tensors(source), _tensors(pages))), "the model arrived changed"
        return Outcome(results(waits)[0], publishes, deliveries, max(extra, _growth(idle)))


def _tensors(buffer: Any) -> list[w.Array]:
    return np.split(np.frombuffer(buffer, np.float32), _TENSORS)


def _model(buffer: Any) -> w.Batch:
    return {w.STAMP: np.zeros(1, np.float32)} | {f"layer{n}": tensor for n, tensor in enumerate(_tensors(buffer))}


def _time_copy(model: w.Batch) -> float:
    started = time.perf_counter()
    _kept = [tensor.copy() for tensor in model.values()]
    return time.perf_counter() - started


def _private(process: psutil.Process) -> int:
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


def _growth(idle: dict[psutil.Process, int]) -> int:
    """The most that any subscriber has grown. Ends them all before the machine would run out of memory."""
    growth = max(_private(process) - before for process, before in idle.items())
    if psutil.virtual_memory().available < _LAST_BYTES:
        for process in idle:
            process.kill()
        raise MemoryError(f"the machine is out of memory, and a subscriber has grown by {growth / 1e9:.1f} GB")
    return growth


def _listed(seconds: list[float]) -> str:
    return ", ".join(f"{each:.2f}" for each in seconds) + " s"
