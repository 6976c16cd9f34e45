"""The twelve headline ratios: replay, streaming and weights, beside the systems that people use for them now.

In `small` and `atari`, four actor processes insert batches of 50 into a prioritized table for 3 s, and then a learner
samples 512 and updates their priorities for 3 s; the items are 165 B vectors in a table of a million, or 56 KB stacks
of real Pong frames in a table of 20,000. In `video`, one process streams 15 MB arrays to another, which reads every
page. In `six` and `large`, weights of 4.7 MB in 36 tensors, or of 105 MB in 50, are published whole and loaded by all
of eight processes, round after round for 3 s. The systems take turns, and the figure is the median over the runs of
our rate over the fastest peer's.

Over TCP the weights are set against Redis at its fastest, with the model as one value or with a key for each tensor.
The ratio over JSON, in which small models are often sent, is shown too.
"""

import importlib.util
import shutil
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.harness import peers, workloads
from benchmarks.harness.figures import Effort, Headline, Row, spread


class Target(NamedTuple):
    title: str
    figure: str
    ours: str
    rivals: tuple[str, ...]
    ratio: float | None
    headline: bool = True


_NETWORKED, _LOCAL = ("Reverb", "TorchRL"), ("cpprb",)
_REDIS, _JSON = ("Redis as one value", "Redis by tensor"), ("Redis as JSON",)
TARGETS = {
    "small": [
        Target("Small inserts, TCP", "insert", "tcp", _NETWORKED, 100),
        Target("Small samples, TCP", "sample", "tcp", _NETWORKED, 6),
        Target("Small samples, TCP, with the fast extra", "sample", "fast", _NETWORKED, 10, headline=False),
        Target("Small inserts, one host", "insert", "shm", _LOCAL, 3),
        Target("Small samples, one host", "sample", "shm", _LOCAL, 12),
    ],
    "atari": [
        Target("Atari inserts, TCP", "insert", "tcp", _NETWORKED, 3),
        Target("Atari samples, TCP", "sample", "tcp", _NETWORKED, 9),
        Target("Atari samples, one host", "sample", "shm", _LOCAL, 2.5),
    ],
    "video": [Target("15 MB items, one host", "stream", "shm", ("Ray", "torch.multiprocessing"), 3.5)],
    "six": [
        Target("Six networks, one host", "weights", "shm", ("Ray",), 4),
        Target("Six networks, TCP", "weights", "tcp", _REDIS, 3),
        Target("Six networks, TCP, over JSON", "weights", "tcp", _JSON, None, headline=False),
    ],
    "large": [
        Target("105 MB weights, one host", "weights", "shm", ("Ray",), 1.5),
        Target("105 MB weights, TCP", "weights", "tcp", _REDIS, 2),
    ],
}


def run(workload: str, effort: Effort) -> Iterator[Row]:
    if workload == "atari":
        workloads.recording("pong")  # here, since the peers' environments have no emulator
    yield from compare(workload, list(filter(_can_run, TARGETS[workload])), effort)


def compare(workload: str, targets: Sequence[Target], effort: Effort) -> Iterator[Row]:
    """Has the systems that the targets name take turns, and judges each target."""
    systems = dict.fromkeys(system for target in targets for system in (target.ours, *target.rivals))
    runs = peers.alternate(list(systems), workload, seconds(effort), effort.runs)
    for target in targets:
        yield judge(target, runs)


def seconds(effort: Effort) -> float:
    return effort.pick(3, quick=0.2)


def judge(target: Target, runs: list[peers.Run]) -> Row:
    ratios = peers.ratios(runs, target.figure, target.ours, target.rivals)
    measured = f"{spread(ratios)}: {peers.medians(runs, target.figure, (target.ours, *target.rivals))}"
    if target.ratio is None:
        return Row(target.title, measured)
    headline = Headline(target.title, target.rivals, ratios) if target.headline else None
    return Row(target.title, measured, f"at least {target.ratio}x", statistics.median(ratios) >= target.ratio, headline)


def _can_run(target: Target) -> bool:
    if target.ours == "fast" and not importlib.util.find_spec("numba"):
        print(f"Skipped {target.title}: Numba is not installed.\n")
        return False
    if target.rivals[0].startswith("Redis") and not shutil.which("redis-server"):
        print(f"Skipped {target.title}: redis-server is not installed.\n")
        return False
    return True
