"""Replay and streaming, beside the systems that people use for them now.

In `small` and `atari`, four actor processes insert batches of 50 into a prioritized table for 3 s, and then a learner
samples 512 and updates their priorities for 3 s; the items are 165 B vectors in a table of a million, or 56 KB stacks
of real Pong frames in a table of 20,000. In `video`, one process streams 15 MB arrays to another, which reads every
page. The systems take turns, and the figure is the median over the runs of our rate over the fastest peer's.
"""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.harness import peers, workloads
from benchmarks.harness.figures import Effort, Row, spread


class Target(NamedTuple):
    figure: str
    transport: str
    rivals: tuple[str, ...]
    ratio: float


_NETWORKED, _LOCAL = ("Reverb", "TorchRL"), ("cpprb",)
TARGETS = {
    "small": [
        Target("insert", "tcp", _NETWORKED, 30),
        Target("sample", "tcp", _NETWORKED, 4),
        Target("insert", "shm", _LOCAL, 1),
        Target("sample", "shm", _LOCAL, 5),
    ],
    "atari": [
        Target("insert", "tcp", _NETWORKED, 3),
        Target("sample", "tcp", _NETWORKED, 5),
        Target("sample", "shm", _LOCAL, 1.3),
    ],
    "video": [Target("stream", "shm", ("Ray", "torch.multiprocessing"), 2)],
}


def run(workload: str, effort: Effort) -> Iterator[Row]:
    if workload == "atari":
        workloads.recording("pong")  # here, since the peers' environments have no emulator
    systems = dict.fromkeys(system for target in TARGETS[workload] for system in (target.transport, *target.rivals))
    runs = peers.alternate(list(systems), workload, effort.pick(3, quick=0.2), effort.runs)
    for figure, transport, rivals, target in TARGETS[workload]:
        ratios = peers.ratios(runs, figure, transport, rivals)
        measured = f"{spread(ratios)}: {peers.medians(runs, figure, (transport, *rivals))}"
        met = statistics.median(ratios) >= target
        yield Row(f"{workload} {figure}, {transport}", measured, f"at least {target}x", met)
