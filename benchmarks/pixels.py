"""What a stacked 56 KB Atari transition takes in the broker, and on the wire.

An actor replays 5,000 recorded frames of random play over TCP, each stamped with a serial number so that none ever
repeats, into a fresh broker's prioritized table, until it is full and a quarter of it has been replaced. Memory is
the whole growth of the broker's resident set, over the table's capacity. Wire bytes are those that the broker counted
on the connection, for the inserts and for one sample of 512.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import tensorbroker as tb
from benchmarks.harness import workloads as w
from benchmarks.harness.figures import Effort, Row
from tensorbroker.cli.bench.data import Stacks

_CAPACITY = {"pong": 100_000, "breakout": 50_000, "seaquest": 50_000, "noise": 20_000}
_INSERTS = {"50 steps an insert": (50, 1), "one step": (1, 1), "one step of 16 environments": (1, 16)}
_TARGET_BYTES, _TARGET_GB = 500, 1.5


class Cost(NamedTuple):
    """Bytes for one transition."""

    held: float
    inserted: float
    sampled: float


def run(effort: Effort) -> Iterator[Row]:
    for game, capacity in _CAPACITY.items():
        for way, (steps, environments) in _INSERTS.items():
            cost = _fill(game, effort.pick(capacity, quick=400), steps, environments)
            measured = f"{cost.held:,.0f} B held; on the wire {cost.inserted:,.0f} B in, {cost.sampled:,.0f} B out"
            verdict = (f"at most {_TARGET_BYTES} B held", cost.held <= _TARGET_BYTES) if game == "pong" else ()
            yield Row(f"{game}, {way}", measured, *verdict)
    capacity = effort.pick(2_000_000, quick=2000)
    gigabytes = _fill("pong", capacity, 50, 1).held * capacity / 1e9
    yield Row(f"{capacity:,} of pong", f"{gigabytes:.3f} GB", f"at most {_TARGET_GB} GB", gigabytes <= _TARGET_GB)


def _fill(game: str, capacity: int, steps: int, environments: int) -> Cost:
    film = _film(game)
    sources = [Stacks(film, number, environments) for number in range(environments)]
    priorities = w.priorities(steps * environments)
    inserts = round(1.25 * capacity / len(priorities))
    with tb.serve() as broker, tb.connect(broker.address, shm=False) as client:
        empty = client.stats()["broker"]["rss_bytes"]
        replay = client.replay("table", capacity=capacity, alpha=w.ALPHA, **sources[0].settings)
        for _ in range(inserts):
            replay.insert(_joined([source.take(steps) for source in sources]), priorities)
        replay.flush()
        assert len(replay) == capacity, "the table holds less than its capacity"
        full = client.stats()
        replay.sample(w.SAMPLE_SIZE)
        (before,), (after,) = full["clients"], client.stats()["clients"]
    return Cost(
        held=(full["broker"]["rss_bytes"] - empty) / capacity,
        inserted=before["bytes_in"] / (inserts * len(priorities)),
        sampled=(after["bytes_out"] - before["bytes_out"]) / w.SAMPLE_SIZE,
    )


def _film(game: str) -> w.Array:
    if game == "noise":
        return np.random.default_rng(0).integers(256, size=(5000, 84, 84), dtype=np.uint8)
    return np.load(w.recording(game))


def _joined(batches: list[w.Batch]) -> w.Batch:
    first, *others = batches
    return {name: np.concatenate([batch[name] for batch in batches]) for name in first} if others else first
