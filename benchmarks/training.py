"""The learning runs. `benchmarks.learning` holds their method and targets, and prints a row for each seed."""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks.harness.figures import Effort, Row, Skipped
from benchmarks.harness.workloads import ROOT


def run(case: str, effort: Effort) -> Iterator[Row]:
    if effort.quick:
        raise Skipped("learning has no quick form")
    met = subprocess.run([sys.executable, "-m", "benchmarks.learning", case], cwd=ROOT).returncode == 0
    print()
    yield Row(f"{case}, every seed", "as above", "as above", met)
