"""The tensor store beside TCPStore, Redis and a manager's dict.

One client writes and reads float32 vectors of 64 B and of 1 MB, singly and 100 at a time, for half a second each,
with the server in another process. Every write waits until the server has it, and every read touches each page.
Rates are values a second, and the ratio is that of our default transport over the fastest peer. The target is to beat
that peer with 100 values at a time, and with values of 1 MB; `calls` has the targets of single small values. On the
broker's host the 64 B reads come from the client's cache, since nothing changes their keys, where a peer's are round
trips.
"""

import shutil
import statistics
from collections.abc import Iterator

from benchmarks.harness import peers
from benchmarks.harness.figures import Effort, Row, spread

_TARGET = 1


def run(effort: Effort) -> Iterator[Row]:
    rivals = ["TCPStore", "Redis", "Manager.dict"]
    if not shutil.which("redis-server"):
        print("Skipped Redis: redis-server is not installed.\n")
        rivals.remove("Redis")
    systems = ["shm", "tcp", *rivals]
    runs = peers.alternate(systems, "store", effort.pick(0.5, quick=0.01), effort.runs)
    for figure in runs[0]["shm"]:
        ratios = peers.ratios(runs, figure, "shm", rivals)
        title = f"{figure} (cached on one host)" if figure.startswith("64 B reads") else figure
        measured = f"{spread(ratios)}: {peers.medians(runs, figure, systems)}"
        if figure.startswith("64 B") and figure.endswith("singly"):
            yield Row(title, measured)
        else:
            yield Row(title, measured, f"over {_TARGET}x", statistics.median(ratios) > _TARGET)
