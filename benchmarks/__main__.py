"""Runs the named benchmarks, or all of them, and prints each figure against its target as Markdown.

Exits 1 if a target is missed or a benchmark fails. Figures are those of a plain install unless they say "fast".
Run it on an otherwise idle machine.
"""

import functools
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

import click

from benchmarks import (
    deltas,
    feed,
    growth,
    handover,
    huge,
    inference,
    journal,
    large_model,
    limits,
    load,
    memory,
    messages,
    monitoring,
    partition,
    pixels,
    relays,
    sb3,
    scaling,
    sequences,
    shards,
    stalls,
    store,
    throughput,
    torchrl_buffer,
    training,
    usage,
    windows,
)
from benchmarks.harness import chart, machine
from benchmarks.harness.figures import Effort, Headline, Row, Skipped

BENCHMARKS: dict[str, Callable[[Effort], Iterable[Row]]] = {
    **{name: functools.partial(throughput.run, name) for name in throughput.TARGETS},
    **{name: functools.partial(messages.run, name) for name in messages.TARGETS},
    **{name: functools.partial(windows.run, name) for name in windows.TARGETS},
    "sequences": sequences.run,
    "inference": inference.run,
    "limits": limits.run,
    **{f"usage-{items}": functools.partial(usage.run, items) for items in ("small", "atari")},
    "growth": growth.run,
    "relays": relays.run,
    "shards": shards.run,
    "huge": huge.run,
    "deltas": deltas.run,
    "large-model": large_model.run,
    "partition": partition.run,
    "store": store.run,
    "torchrl": torchrl_buffer.run,
    "handover": handover.run,
    "feed": feed.run,
    "scaling": scaling.run,
    "memory": memory.run,
    "pixels": pixels.run,
    "journal": journal.run,
    "monitoring": monitoring.run,
    "stalls": stalls.run,
    "load": load.run,
    "sb3": sb3.run,
    **{name: functools.partial(training.run, name) for name in ("cartpole", "acer", "minatar", "pong", "r2d2", "dpg")},
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--runs", type=click.IntRange(min=1), default=3, show_default=True, help="Of each comparison.")
@click.option("--quick", is_flag=True, help="Tiny sizes and times, which only show that the benchmarks work.")
@click.option(
    "--chart",
    "picture",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help=f"Draw the ratios of {', '.join(throughput.TARGETS)} into this SVG file.",
)
def main(names: tuple[str, ...], runs: int, quick: bool, picture: Path | None) -> None:
    if picture and names and not set(names) & set(throughput.TARGETS):
        raise click.UsageError(f"--chart needs some of {', '.join(throughput.TARGETS)}")
    if picture and not picture.parent.is_dir():
        raise click.UsageError(f"--chart: there is no folder {picture.parent}")
    os.environ["TENSORBROKER_COMPILED"] = "0"  # a plain install, whether or not Numba is there
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.echo(machine.describe())
    effort = Effort(1 if quick else runs, quick)
    headlines: list[Headline] = []
    failed = [name for name in names or BENCHMARKS if not _passes(name, effort, headlines)]
    if picture and headlines:
        picture.write_text(chart.draw(headlines, effort), encoding="utf-8")
    if failed:
        raise SystemExit(f"\nMissed or failed: {', '.join(failed)}")


def _passes(name: str, effort: Effort, headlines: list[Headline]) -> bool:
    click.echo(f"\n## {name}\n")
    started, passes = time.monotonic(), True
    try:
        for index, row in enumerate(BENCHMARKS[name](effort)):
            if index == 0:
                click.echo("| Figure | Measured | Target | Result |\n|---|---|---|---|")
            result = "" if row.met is None else "not judged" if effort.quick else "met" if row.met else "**missed**"
            click.echo(f"| {row.figure} | {row.measured} | {row.target} | {result} |")
            passes &= result != "**missed**"
            if row.headline:
                headlines.append(row.headline)
    except Skipped as reason:
        click.echo(f"Skipped: {reason}.")
    except Exception:  # the benchmarks that follow are still worth their time
        traceback.print_exc()
        passes = False
    click.echo(f"\nTook {time.monotonic() - started:.0f} s.")
    return passes


if __name__ == "__main__":
    main()
