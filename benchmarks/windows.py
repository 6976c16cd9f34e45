"""Steps that are added singly and sampled as windows, beside Reverb and beside TorchRL's `SliceSampler`.

Four actor processes add one step at a time to a uniform table for 3 s, and then a learner samples 16 windows of 64
steps for 3 s. In `windows` a step is 96 B of control, and the table has room for a million. In `films` its observation
is one real Pong frame, and the table has room for 100,000; on one host we store frames with `compress=False`. Adds are
counted in steps, and samples in windows.

Reverb samples from the windows that its actors had time to add. Our table is filled before the learner begins, with
episodes of 2,000 steps, and so is TorchRL's. That one lies in the learner's own process and has no actors, while our
learner on one host still asks a broker, with the default `prefetch`.

The systems take turns, and a figure is the median over the runs of our rate over the peer's.
"""

from collections.abc import Iterator

from benchmarks.harness import workloads
from benchmarks.harness.figures import Effort, Row
from benchmarks.throughput import Target, compare

_NETWORKED, _LOCAL = ("Reverb",), ("SliceSampler",)
TARGETS = {
    "windows": [
        Target("96 B steps added, TCP", "insert", "tcp", _NETWORKED, 15, headline=False),
        Target("Windows of 96 B steps, TCP", "sample", "tcp", _NETWORKED, 6, headline=False),
        Target("Windows of 96 B steps, one host", "sample", "shm", _LOCAL, 2, headline=False),
    ],
    "films": [
        Target("Frames added, TCP", "insert", "tcp", _NETWORKED, 6, headline=False),
        Target("Windows of frames, TCP", "sample", "tcp", _NETWORKED, 4, headline=False),
        Target("Windows of frames, one host", "sample", "shm", _LOCAL, 8, headline=False),
    ],
}


def run(workload: str, effort: Effort) -> Iterator[Row]:
    if workload == "films":
        workloads.recording("pong")  # The peers' environments have no emulator.
    yield from compare(workload, TARGETS[workload], effort)
