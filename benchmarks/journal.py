"""What `--data-dir` costs.

Four actor processes insert batches of 50 into a prioritized table over TCP for 3 s, with the journal and without it
in turn: the 165 B vectors of `small`, and the stacked Pong frames of `atari`. Meanwhile another client reads a key
every millisecond, and its slowest read is the stall. Then a broker that holds a table of 1 GB is killed, and timed
from its next start to its first sample, with the files in the system's cache. The data goes in $TMPDIR.
"""

import functools
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

import tensorbroker as tb
from benchmarks.harness import workloads as w
from benchmarks.harness.figures import Effort, Row, spread
from benchmarks.harness.timing import processes, results
from benchmarks.systems import ours

_TARGET_RATIO, _TARGET_STALL, _TARGET_RESTART = 0.7, 0.05, 10


class Load(NamedTuple):
    rate: float
    stall: float


class Actor:
    def __init__(self, address: str, workload: str) -> None:
        frames = {"obs": 2, "next_obs": 2} if workload == "atari" else None
        client = tb.connect(address, shm=False)
        replay = client.replay("table", capacity=w.CAPACITY[workload], alpha=w.ALPHA, frames=frames)
        self._loop = ours.actor(replay, workload)

    def rate(self, seconds: float) -> float:
        return self._loop.rate(seconds)


def run(effort: Effort) -> Iterator[Row]:
    seconds = effort.pick(3, quick=0.1)
    w.recording("pong")  # once, and not in every actor
    for workload in "small", "atari":
        runs = [[_load(workload, seconds, kept) for kept in (True, False)] for _ in range(effort.runs)]
        ratios = [on.rate / off.rate for on, off in runs]
        rates = [statistics.median(load.rate for load in loads) for loads in zip(*runs, strict=True)]
        stalls = [max(load.stall for load in loads) for loads in zip(*runs, strict=True)]
        yield Row(
            f"{workload} insert rate",
            f"{spread(ratios)}: {rates[0]:,.0f}/s with the journal, {rates[1]:,.0f}/s without",
            f"at least {_TARGET_RATIO}x",
            statistics.median(ratios) >= _TARGET_RATIO,
        )
        yield Row(
            f"{workload}, longest stall of another client",
            f"{stalls[0] * 1e3:.0f} ms with the journal, {stalls[1] * 1e3:.0f} ms without",
            f"under {_TARGET_STALL * 1e3:.0f} ms",
            stalls[0] < _TARGET_STALL,
        )
    size = effort.pick(10**9, quick=10**6)
    took = _restart(size)
    figure = f"from a start to a sample of {size / 1e9:g} GB"
    yield Row(figure, f"{took:.1f} s", f"at most {_TARGET_RESTART} s", took <= _TARGET_RESTART)


def _load(workload: str, seconds: float, kept: bool) -> Load:
    with (
        tempfile.TemporaryDirectory() as folder,
        tb.serve(data_dir=folder if kept else None) as broker,
        tb.connect(broker.address, shm=False) as bystander,
        processes([functools.partial(Actor, broker.address, workload)] * w.ACTORS) as start,
    ):
        store = bystander.store()
        store["key"] = 1
        rates = start("rate", seconds)
        stall = max(_waits(store, rates), default=0.0)
        return Load(sum(results(rates)), stall)


def _waits(store: Any, work: list[Future[Any]]) -> Iterator[float]:
    while not all(part.done() for part in work):
        asked = time.perf_counter()
        store["key"]
        yield time.perf_counter() - asked
        time.sleep(0.001)


def _restart(size: int) -> float:
    """The table is filled in the actors' batches of 50, which the client joins as they pile up."""
    batch, priorities = w.batches("small")[0], w.priorities(w.INSERT_SIZE)
    inserts = size // sum(column.nbytes for column in batch.values())
    with tempfile.TemporaryDirectory() as folder:
        with tb.serve(data_dir=folder, max_memory="2GB") as broker:
            with tb.connect(broker.address) as client:
                replay = client.replay("table", capacity=inserts * w.INSERT_SIZE, alpha=w.ALPHA)
                for _ in range(inserts):
                    replay.insert(batch, priorities)
            os.kill(broker.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        started = time.perf_counter()
        with tb.serve(data_dir=folder, max_memory="2GB") as broker, tb.connect(broker.address) as client:
            replay = client.replay("table")
            sample = replay.sample(w.SAMPLE_SIZE)
            took = time.perf_counter() - started
            assert len(replay) == inserts * w.INSERT_SIZE, "the table lost items"
            assert np.isin(sample.data["reward"], batch["reward"]).all(), "the table's items have changed"
    return took
