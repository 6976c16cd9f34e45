"""Small messages, beside the queues and the store that people already have, and beside the first release.

In `items` and `rollouts`, four processes put items one at a time on a queue of 1,024, and one takes them in stacked
batches of 32, for 3 s after a warm-up. An item is a step of 290 B, or a rollout of 20 Pong frames, 140 KB; its reward
differs from its neighbours'. Our puts go in the background, as those of `multiprocessing.Queue` do.

In `calls`, one client writes a 64 B vector, or reads it, and waits each time. On the broker's host, an unchanged key is
read from a cache with no message, so that row sets a cache against a round trip. In the row beside it a second client
changes the key before every read, and only the reads are timed.

In `release`, one client fills a queue with 500 of the 290 B steps by plain `put`s, and empties it by `pop`s, again and
again for 3 s; the two are timed apart. The first release runs its own client and its own broker.

The systems take turns, and a figure is the median over the runs of our rate over the fastest peer's.
"""

import shutil
from collections.abc import Iterator

from benchmarks.harness import release, workloads
from benchmarks.harness.figures import Effort, Row, Skipped
from benchmarks.throughput import Target, compare

_QUEUES, _REDIS = ("faster-fifo", "multiprocessing.Queue"), ("Redis",)
TARGETS = {
    "items": [
        Target("290 B items, one host", "stream", "shm", _QUEUES, 1.5),
        Target("290 B items, TCP", "stream", "tcp", ("multiprocessing.Queue",), 2),
    ],
    "rollouts": [Target("140 KB rollouts, one host", "stream", "shm", _QUEUES, 1.5)],
    "calls": [
        Target("A 64 B write, TCP", "write", "tcp", _REDIS, 0.6),
        Target("A 64 B read, TCP", "read", "tcp", _REDIS, 0.6),
        Target("A bare pyzmq round trip, over a Redis read", "read", "pyzmq", _REDIS, None),
        Target("A read of an unchanged key, one host: a cache against a round trip", "read", "shm", _REDIS, 5),
        Target("A read of a key that changes before every read, one host", "changed read", "shm", _REDIS, None),
    ],
    "release": [
        Target(f"A plain {call}, {where}", call, variant, (f"released {variant}",), 2)
        for variant, where in {"shm": "one host", "tcp": "TCP"}.items()
        for call in ("put", "pop")
    ],
}


def run(workload: str, effort: Effort) -> Iterator[Row]:
    if workload == "rollouts":
        workloads.recording("pong")  # The peers' environments have no emulator.
    if workload == "calls" and not shutil.which("redis-server"):
        raise Skipped("redis-server is not installed")
    if workload == "release" and (reason := release.why_missing()):
        raise Skipped(reason)
    yield from compare(workload, [target._replace(headline=False) for target in TARGETS[workload]], effort)
