"""The recipe for central inference, beside the same program over `multiprocessing.Pipe`.

Eight actor processes each send an observation of 256 B and wait for its action, again and again for 3 s after a
warm-up. One process answers them in batches with a single linear layer. Neither the model nor an environment takes any
time to speak of, so the rate is the most that the messages allow. The recipe returns the actions through a
store; a queue for each actor is shown beside it. There is no target.
"""

import statistics
from collections.abc import Iterator

from benchmarks.harness import peers
from benchmarks.harness.figures import Effort, Row
from benchmarks.throughput import Target, judge, seconds

_PIPE = "multiprocessing.Pipe"
_OURS = {  # Each has a title, a system and a workload.
    "shm": ("Actions, one host", "shm", "inference"),
    "tcp": ("Actions, TCP", "tcp", "inference"),
    "queues": ("Actions, one host, with a queue for each actor", "shm", "inference-queues"),
}


def run(effort: Effort) -> Iterator[Row]:
    work = {name: (system, workload) for name, (_, system, workload) in _OURS.items()} | {_PIPE: (_PIPE, "inference")}
    peers.introduce([_PIPE], effort.runs)
    runs = [{name: peers.measure(*work[name], seconds(effort), run) for name in work} for run in range(effort.runs)]
    for name, (title, _, _) in _OURS.items():
        yield judge(Target(title, "actions", name, (_PIPE,), None), runs)
    sizes = {name: statistics.median(rates[name]["batch"] for rates in runs) for name in work}
    yield Row("The mean batch", ", ".join(f"{name} {size:.1f}" for name, size in sizes.items()))
