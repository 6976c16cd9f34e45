"""tensorbroker, through its public interface alone. The first argument is the transport: tcp or shm."""

import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

import tensorbroker as tb
from benchmarks import systems
from benchmarks.harness import workloads as w
from benchmarks.harness.timing import Loop, background


def actor(replay: tb.Replay, workload: str) -> Loop:
    feed = (_stamped if workload == "atari" else itertools.cycle)(w.batches(workload))
    priorities = w.priorities(w.INSERT_SIZE)
    return Loop(lambda: replay.insert(next(feed), priorities), w.INSERT_SIZE, replay.flush).warm()


def learner(replay: tb.Replay, workload: str) -> Loop:
    samples, priorities = replay.batches(w.SAMPLE_SIZE, beta=w.BETA, prefetch=2), w.priorities(w.SAMPLE_SIZE)
    return Loop(lambda: replay.update_priorities(next(samples).ids, priorities), w.SAMPLE_SIZE, replay.flush).warm()


def produce(queue: tb.Queue) -> None:
    item = np.ones(w.VIDEO_SHAPE, np.float32)
    while True:
        queue.put(item)


def measure(shm: bool, workload: str, seconds: float) -> systems.Rates:
    with tb.serve() as broker, tb.connect(broker.address, shm=shm) as client:
        if workload == "store":
            return systems.store_rates(client.store(), seconds)
        if workload == "video":
            queue = client.queue("video", capacity=w.VIDEO_AHEAD)
            with background(produce, queue):
                return systems.stream_rates(queue.pop, seconds)
        pixels: dict[str, Any] = {"frames": {"obs": 2, "next_obs": 2}, "compress": not shm}
        replay = client.replay(
            "t", capacity=w.CAPACITY[workload], alpha=w.ALPHA, **pixels if workload == "atari" else {}
        )
        return systems.replay_rates(actor, learner, seconds, replay, workload)


def _stamped(batches: list[w.Batch]) -> Iterator[w.Batch]:
    """The batches for ever, marked anew on each pass, or we would gain from repeats that real play does not have."""
    rng = np.random.default_rng()
    while True:
        stamp = rng.integers(256, size=4, dtype=np.uint8)
        for batch in batches:
            batch["obs"][..., 0, :4] = batch["next_obs"][..., 0, :4] = stamp
            yield batch


if __name__ == "__main__":
    systems.main(functools.partial(measure, sys.argv.pop(1) == "shm"))
