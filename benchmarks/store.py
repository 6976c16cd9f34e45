"""The tensor store beside TCPStore, Redis and a manager's dict.

One client writes and reads float32 vectors of 64 B and of 1 MB, singly and 100 at a time, for half a second each,
with the server in another process. Every write waits until the server has it, and every read touches each page.
Rates are values a second, and the ratio is that of our default transport over the fastest peer; there is no target.
"""

import shutil
from collections.abc import Iterator

from benchmarks.harness import peers
from benchmarks.harness.figures import Effort, Row, spread


def run(effort: Effort) -> Iterator[Row]:
    rivals = ["TCPStore", "Redis", "Manager.dict"]
    if not shutil.which("redis-server"):
        print("Skipped Redis: redis-server is not installed.\n")
        rivals.remove("Redis")
    systems = ["shm", "tcp", *rivals]
    runs = peers.alternate(systems, "store", effort.pick(0.5, quick=0.01), effort.runs)
    for figure in runs[0]["shm"]:
        yield Row(
            figure, f"{spread(peers.ratios(runs, figure, 'shm', rivals))}: {peers.medians(runs, figure, systems)}"
        )
