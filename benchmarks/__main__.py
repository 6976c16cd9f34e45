"""Runs the named benchmarks, or all of them, and prints each figure against its target as Markdown.

Exits 1 if a target is missed or a benchmark fails. Run it on an otherwise idle machine.
"""

import functools
import signal
import time
import traceback
from collections.abc import Callable, Iterable

import click

from benchmarks import handover, journal, load, memory, pixels, scaling, store, throughput, training
from benchmarks.harness import machine
from benchmarks.harness.figures import Effort, Row, Skipped

BENCHMARKS: dict[str, Callable[[Effort], Iterable[Row]]] = {
    **{name: functools.partial(throughput.run, name) for name in ("small", "atari", "video")},
    "store": store.run,
    "handover": handover.run,
    "scaling": scaling.run,
    "memory": memory.run,
    "pixels": pixels.run,
    "journal": journal.run,
    "load": load.run,
    **{name: functools.partial(training.run, name) for name in ("cartpole", "acer", "minatar", "pong")},
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--runs", type=click.IntRange(min=1), default=3, show_default=True, help="Of each comparison.")
@click.option("--quick", is_flag=True, help="Tiny sizes and times, which only show that the benchmarks work.")
def main(names: tuple[str, ...], runs: int, quick: bool) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.echo(machine.describe())
    effort = Effort(1 if quick else runs, quick)
    if failed := [name for name in names or BENCHMARKS if not _passes(name, effort)]:
        raise SystemExit(f"\nMissed or failed: {', '.join(failed)}")


def _passes(name: str, effort: Effort) -> bool:
    click.echo(f"\n## {name}\n")
    started, passes = time.monotonic(), True
    try:
        for index, row in enumerate(BENCHMARKS[name](effort)):
            if index == 0:
                click.echo("| Figure | Measured | Target | Result |\n|---|---|---|---|")
            result = "" if row.met is None else "not judged" if effort.quick else "met" if row.met else "**missed**"
            click.echo(f"| {row.figure} | {row.measured} | {row.target} | {result} |")
            passes &= result != "**missed**"
    except Skipped as reason:
        click.echo(f"Skipped: {reason}.")
    except Exception:  # the benchmarks that follow are still worth their time
        traceback.print_exc()
        passes = False
    click.echo(f"\nTook {time.monotonic() - started:.0f} s.")
    return passes


if __name__ == "__main__":
    main()
