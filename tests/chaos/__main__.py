"""`python -m tests.chaos --kills 200 --seed 1`. Exits with 1 on a violation, and then keeps the run's folder."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.cluster import SCENARIOS
from tests.chaos.runner import Conductor
from tests.chaos.sabotage import SABOTAGES


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description="Faults under load, with a checker.")
    parser.add_argument("--scenario", choices=SCENARIOS, default="single", help="one broker, or everything together")
    parser.add_argument("--kills", type=int, default=200, help="how many rounds, each ended by the kill of a server")
    parser.add_argument("--backups", type=int, help="in place of --kills: so many rounds, each with a backup too")
    parser.add_argument("--seed", type=int, default=1, help="chooses the faults, their order and their lengths")
    parser.add_argument("--sabotage", choices=SABOTAGES, help="breaks the broker on purpose, so the run must fail")
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("TENSORBROKER_")]:
        del os.environ[name]

    folder, started = Path(tempfile.mkdtemp(prefix="tensorbroker-chaos-")), time.monotonic()
    conductor = Conductor(folder, SCENARIOS[options.scenario], options.seed, options.sabotage, bool(options.backups))
    conductor.run(options.backups or options.kills)
    violations = conductor.checker.violations
    print(f"{options.scenario}, seed {options.seed}, {time.monotonic() - started:.0f} s")
    for title, counts in ("faults", conductor.faults), ("work", conductor.checker.counts):
        print(f"{title}:", ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items())))
    print(f"violations: {sum(map(len, violations.values())):,}")
    for kind, details in violations.items():
        for detail in details[:5]:
            print(f"  {kind}: {detail}")
    if violations:
        print(f"The history and the brokers' data are in {folder}")
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
