"""What a table of windows costs, and whether that stays put as it grows. Every client uses TCP.

Memory. A fresh broker's table of 2 million 96 B steps is filled, a quarter of it is replaced, and it is sampled. A
step's bytes are the growth of the broker's resident memory over the capacity. The same steps go to a table with a
`length` of 64 and to one without, and the figure is the difference.

Samples. One broker holds three full tables of those steps: 2 million from 10 streams, 20 million from 10, and 2 million
from 1,000. The streams are the environments of one vector, so they alternate at every step, and no two steps of a
window are neighbours. Episodes have 2,000 steps. In a run, a learner samples 16 windows of 64 from each table in turn
for 0.2 s, five times over. The cost is the broker's CPU time for a sample, and ratios are taken within a run.

Adds. One client calls `stream.add` for 1.5 s. For as long, it instead inserts the latest 64 steps at every step into a
table without `length`, from a buffer in which they need no stacking. Both tables hold 20,000, and take Pong frames with
`frames=`. There is no target.

Files. A full table of a million 96 B steps, or of 100,000 Pong frames, is saved to the temporary folder and loaded as
a new table, with the file still in the page cache. Each call runs in a fresh process, and its memory is that process's
peak resident set, less what it had before. There is no target.
"""

import functools
import itertools
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import tensorbroker as tb
from benchmarks.harness import workloads as w
from benchmarks.harness.figures import Effort, Row, Skipped, per_second, spread
from benchmarks.harness.timing import Loop, processes, results
from benchmarks.systems import ours

_SELECTORS = {"uniform": 0.0, "prioritized": w.ALPHA}
_STEPS = {"windows": "96 B steps", "films": "Pong frames"}
_TARGET_BYTES, _TARGET_RATIO = 32, 1.3
_FEW_STREAMS, _MANY_STREAMS, _GROWTH = 10, 1000, 10
_ROLLOUT = 10_000  # One call of a fill adds so many steps, of all its streams together.
_TURNS = 5
_ADDED_CAPACITY = 20_000
_ROOM_FOR_A_STEP = 160  # A stored step takes somewhat fewer bytes than this.


class Table(NamedTuple):
    capacity: int
    alpha: float
    streams: int = _FEW_STREAMS
    length: int | None = w.LENGTH

    def filled(self, client: tb.Client, name: str, times: float = 1) -> tb.Replay:
        """Makes the table, and adds so many times its capacity."""
        replay = client.replay(name, capacity=self.capacity, alpha=self.alpha, length=self.length)
        stream, shape = replay.stream(self.streams), (_ROLLOUT // self.streams, self.streams)
        rollout = {key: np.resize(column, shape + column.shape[1:]) for key, column in w.episode("windows").items()}
        priorities = w.priorities(_ROLLOUT).reshape(shape) if self.alpha else None
        for count in range(1, round(times * self.capacity / _ROLLOUT) + 1):
            stream.extend(rollout, last=count * shape[0] % w.EPISODE == 0, priorities=priorities)
        replay.flush()
        assert len(replay) == self.capacity, "the table holds less than its capacity"
        return replay


class Transfer(NamedTuple):
    seconds: float
    peak_bytes: int


class Archivist:
    """Saves or loads one table. A process's peak memory never falls, so each serves for one call."""

    def __init__(self, address: str, name: str) -> None:
        self._replay = tb.connect(address, shm=False).replay(name)

    def transfer(self, call: str, path: Path) -> Transfer:
        before, started = _own_memory("VmRSS"), time.perf_counter()
        getattr(self._replay, call)(path)
        return Transfer(time.perf_counter() - started, _own_memory("VmHWM") - before)


def run(effort: Effort) -> Iterator[Row]:
    capacity = effort.pick(2_000_000, quick=70_000)  # Even the quick size gives each of 1,000 streams a window.
    needed = (_GROWTH + 2) * capacity * _ROOM_FOR_A_STEP
    if not psutil.LINUX or psutil.virtual_memory().available < needed:
        raise Skipped(f"it needs Linux, and {needed / 1e9:.1f} GB of free memory")
    for selector, alpha in _SELECTORS.items():
        yield _memory(selector, Table(capacity, alpha), effort)
    for selector, alpha in _SELECTORS.items():
        yield from _samples(selector, Table(capacity, alpha), effort)
    for workload in _STEPS:
        yield _adds(workload, effort)
    for workload in _STEPS:
        yield from _files(workload, effort)


def _memory(selector: str, table: Table, effort: Effort) -> Row:
    runs = [(_step_bytes(table), _step_bytes(table._replace(length=None))) for _ in range(effort.runs)]
    extra = statistics.median(linked - plain for linked, plain in runs)
    linked, plain = map(statistics.median, zip(*runs, strict=True))
    figure, measured = (
        f"A step's bytes for `length`, {selector}",
        f"{extra:.1f} B: {linked:.1f} B, {plain:.1f} B without",
    )
    return Row(figure, measured, f"at most {_TARGET_BYTES} B", extra <= _TARGET_BYTES)


def _step_bytes(table: Table) -> float:
    with tb.serve() as broker, tb.connect(broker.address, shm=False) as client:
        memory = psutil.Process(broker.pid).memory_info
        empty = memory().rss
        table.filled(client, "table", 1.25).sample(w.WINDOWS)
        return (memory().rss - empty) / table.capacity


def _samples(selector: str, base: Table, effort: Effort) -> Iterator[Row]:
    large, crowded = base._replace(capacity=_GROWTH * base.capacity), base._replace(streams=_MANY_STREAMS)
    titles = f"{large.capacity:,} steps over {base.capacity:,}", f"{crowded.streams:,} streams over {base.streams}"
    with tb.serve() as broker, tb.connect(broker.address, shm=False) as client:
        replays = [table.filled(client, f"table{index}") for index, table in enumerate((base, large, crowded))]
        runs = [_sample_costs(client, replays, effort.pick(0.2, quick=0.005)) for _ in range(effort.runs)]
    usual, *others = np.transpose(runs)
    for title, costs in zip(titles, others, strict=True):
        ratios = (costs / usual).tolist()
        measured = f"{spread(ratios)}: {np.median(costs):.0f} µs, {np.median(usual):.0f} µs"
        met = statistics.median(ratios) <= _TARGET_RATIO
        yield Row(f"A {selector} sample, {title}", measured, f"at most {_TARGET_RATIO}x", met)


def _sample_costs(client: tb.Client, replays: list[tb.Replay], seconds: float) -> w.Array:
    """Microseconds of the broker's CPU for a sample of each table."""
    spent, samples = np.zeros((2, len(replays)))
    for _, (index, replay) in itertools.product(range(_TURNS), enumerate(replays)):
        assert replay.sample(w.WINDOWS).data["obs"].shape[:2] == (w.WINDOWS, w.LENGTH)
        before, end = client.stats()["broker"]["cpu_seconds"], time.perf_counter() + seconds
        while time.perf_counter() < end:
            replay.sample(w.WINDOWS)
            samples[index] += 1
        spent[index] += client.stats()["broker"]["cpu_seconds"] - before
    return 1e6 * spent / samples


def _adds(workload: str, effort: Effort) -> Row:
    settings, seconds = {"capacity": _ADDED_CAPACITY, **ours.step_settings(workload)}, effort.pick(1.5, quick=0.05)
    with tb.serve() as broker, tb.connect(broker.address, shm=False) as client:
        loops = (
            ours.step_actor(client.replay("steps", length=w.LENGTH, **settings), workload),
            _window_actor(client.replay("windows", **settings), workload),
        )
        runs = [[loop.rate(seconds) for loop in loops] for _ in range(effort.runs)]
    singly, whole = (per_second(statistics.median(side)) for side in zip(*runs, strict=True))
    ratios = spread([singly / whole for singly, whole in runs])
    return Row(f"{_STEPS[workload]} by `stream.add`, over a whole window for each", f"{ratios}: {singly}, {whole}")


def _window_actor(replay: tb.Replay, workload: str) -> Loop:
    """Each step is kept at two places, a window apart, so that the latest window is always one slice."""
    feed, places = w.play(workload), itertools.cycle(range(w.LENGTH))
    kept = {name: np.zeros((1, 2 * w.LENGTH, *field.shape), field.dtype) for name, field in next(feed).items()}

    def insert() -> None:
        place = next(places)
        for name, field in next(feed).items():
            kept[name][0, place :: w.LENGTH] = field
        replay.insert({name: column[:, place + 1 : place + 1 + w.LENGTH] for name, column in kept.items()})

    loop = Loop(insert, drain=replay.flush).warm(w.LENGTH)
    loop.drain()
    return loop


def _files(workload: str, effort: Effort) -> Iterator[Row]:
    steps = effort.pick(w.STEP_CAPACITY[workload], quick=w.EPISODE)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table")
        runs = [_save_and_load(workload, steps, path) for _ in range(effort.runs)]
        megabytes = path.stat().st_size / 1e6
    for call in runs[0]:
        seconds = statistics.median(run[call].seconds for run in runs)
        peak = max(run[call].peak_bytes for run in runs)
        yield Row(
            f"`{call}` of {steps:,} {_STEPS[workload]}, a file of {megabytes:,.1f} MB",
            f"{per_second(steps / seconds)}, {megabytes / seconds:,.0f} MB/s; the client grows by {peak / 1e6:,.0f} MB",
        )


def _save_and_load(workload: str, steps: int, path: Path) -> dict[str, Transfer]:
    transfers = {}
    with tb.serve() as broker, tb.connect(broker.address, shm=False) as client:
        replay = client.replay("original", capacity=steps, length=w.LENGTH, **ours.step_settings(workload))
        ours.fill(replay, workload, steps)
        for call, name in ("save", "original"), ("load", "copy"):
            with processes([functools.partial(Archivist, broker.address, name)]) as start:
                (transfers[call],) = results(start("transfer", call, path))
        assert len(client.replay("copy")) == steps, "some steps were not loaded"
    return transfers


def _own_memory(field: str) -> int:
    """Bytes, by the kernel's count. The peak of `getrusage` would not do, since it begins at the parent's size."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
