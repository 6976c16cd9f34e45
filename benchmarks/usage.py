"""Replay as people really call it, over TCP, beside the faster of Reverb and TorchRL.

The work of `small` or `atari`, for 1.5 s a figure, changed in one way at a time. The peers also insert one transition
at a time, use batches of 32, and insert while they sample; Reverb's writer takes single steps in any case. Torch
tensors, keys and the journal are set against the peers' plain use: NumPy arrays, unencrypted, in memory.
"""

from collections.abc import Iterator

from benchmarks import systems
from benchmarks.harness import peers, workloads
from benchmarks.harness.figures import Effort, Row
from benchmarks.throughput import Target, judge

_RIVALS = "Reverb", "TorchRL"
_VARIANTS = {"torch": "torch tensors", "keys": "with keys", "journal": "with the journal"}


def run(items: str, effort: Effort) -> Iterator[Row]:
    if items == "atari":
        workloads.recording("pong")
    seconds = effort.pick(1.5, quick=0.1)
    work = dict.fromkeys(("tcp", *_RIVALS), f"{items}-uses") | dict.fromkeys(_VARIANTS, items)
    peers.introduce(_RIVALS, effort.runs)
    runs = [{name: peers.measure(name, work[name], seconds, run) for name in work} for run in range(effort.runs)]
    for side in "insert", "sample":
        for use in filter(None, workloads.USES):
            if (figure := systems.figure_of(side, use)) in runs[0]["tcp"]:
                yield judge(Target(f"{items} {side}s, {use}", figure, "tcp", _RIVALS, 1, headline=False), runs)
        for variant, use in _VARIANTS.items():
            yield judge(Target(f"{items} {side}s, {use}", side, variant, _RIVALS, 1, headline=False), runs)
    yield judge(Target(f"{items} inserts, torch tensors over NumPy's", "insert", "torch", ("tcp",), 0.8, False), runs)
