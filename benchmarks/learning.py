"""Whole training runs through the command line, against their targets.

    python -m benchmarks.learning [cartpole] [acer] [r2d2] [dpg] [minatar] [pong]

With no name, all of them. Prints a Markdown table, and exits 1 on a miss. The time is that of the whole command, from
starting its processes to drawing its curve. Run it on an otherwise idle machine.
"""

import json
import math
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

ACTORS = 2
HIDDEN_VELOCITIES = "tensorbroker/CartPoleNoVelocity-v0"


@dataclass(frozen=True)
class Case:
    algorithm: str
    env: str
    seeds: int
    seconds: int
    target: float | None
    """The return to reach within `seconds`. With none, the run must last that long and end with a finite loss."""

    @property
    def goal(self) -> str:
        if self.target is None:
            return f"a finite loss after {self.seconds} s"
        return f"{self.target:g} within {self.seconds:,} s"

    def met(self, result: dict[str, Any], seconds: float) -> bool:
        if self.target is None:
            return result["stopped"] == "seconds" and math.isfinite(result["metrics"].get("loss", math.nan))
        return result["eval_return"] >= self.target and seconds <= self.seconds


CASES = {
    "cartpole": Case("apex", "CartPole-v1", seeds=5, seconds=180, target=475),
    "acer": Case("acer", "CartPole-v1", seeds=3, seconds=300, target=475),
    "r2d2": Case("r2d2", HIDDEN_VELOCITIES, seeds=3, seconds=600, target=300),
    "dpg": Case("dpg", "Pendulum-v1", seeds=3, seconds=300, target=-200),
    "minatar": Case("apex", "MinAtar/Breakout-v1", seeds=1, seconds=1200, target=5),
    "pong": Case("apex", "ALE/Pong-v5", seeds=1, seconds=120, target=None),
}
# Each of these runs after the case of its name, so that its return can be given beside that one's.
BESIDE = {"r2d2": [Case("apex", HIDDEN_VELOCITIES, seeds=1, seconds=600, target=None)]}


def train(case: Case, seed: int) -> tuple[dict[str, Any] | None, float]:
    """One run's result, or None if the command failed, and how long it took."""
    program = shutil.which("tensorbroker", path=sysconfig.get_path("scripts")) or "tensorbroker"
    with tempfile.TemporaryDirectory() as out:
        flags = {"env": case.env, "actors": ACTORS, "seed": seed, "seconds": case.seconds, "target": case.target}
        arguments = [f"--{name}={value}" for name, value in flags.items() if value is not None]
        started = time.monotonic()
        done = subprocess.run([program, "train", case.algorithm, *arguments, "--out", out], stdout=subprocess.DEVNULL)
        seconds = time.monotonic() - started
        return None if done.returncode else json.loads(Path(out, "result.json").read_text()), seconds


def figures(result: dict[str, Any] | None) -> list[str]:
    if result is None:
        return ["failed", "", "", ""]
    loss = result["metrics"].get("loss", math.nan)
    return [f"{result['eval_return']:.1f}", f"{result['env_steps']:,}", f"{result['updates']:,}", f"{loss:.3g}"]


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
def main(names: tuple[str, ...]) -> None:
    os.environ["TENSORBROKER_COMPILED"] = "0"  # a plain install, whether or not Numba is there
    print_row("Agent", "Environment", "Seed", "Seconds", "Return", "Steps", "Updates", "Loss", "Target", "Met")
    print_row("---", "---", *["---:"] * 6, "---", "---")
    missed = False
    for case in (case for name in names or CASES for case in (CASES[name], *BESIDE.get(name, []))):
        for seed in range(case.seeds):
            result, seconds = train(case, seed)
            met = result is not None and case.met(result, seconds)
            missed |= not met
            print_row(
                case.algorithm, case.env, seed, f"{seconds:.0f}", *figures(result), case.goal, "yes" if met else "NO"
            )
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
