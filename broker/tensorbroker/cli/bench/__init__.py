"""`tensorbroker bench`: a load generator. It drives the broker through the public client alone."""

import functools
import json
import secrets
import signal
from typing import Any

import click

import tensorbroker as tb
from tensorbroker.cli import options
from tensorbroker.cli.bench.plan import BATCH_SIZE, PUBLISH_SECONDS, LoadPlan

_COUNT, _POSITIVE, _OPTIONAL = click.IntRange(min=1), click.FloatRange(0, 1e9, min_open=True), click.FloatRange(0, 1e6)
_option = functools.partial(click.option, show_default=True)


@click.command()
@_option("--connections", metavar="N", type=_COUNT, default=8, help="Actors, each with a connection of its own.")
@_option("--rate", metavar="N", type=_POSITIVE, default=10_000, help="Transitions a second, of all actors together.")
@_option("--seconds", metavar="N", type=_POSITIVE, default=10, help="How long the load lasts.")
@_option("--data", metavar="small|frames|FILE.npy", default="small", help="Vectors, or made-up or recorded frames.")
@_option("--insert-size", metavar="N", type=_COUNT, default=50, help="Transitions in one insert.")
@_option("--capacity", metavar="N", type=_COUNT, default=100_000, help="Transitions that the table holds.")
@_option("--batches", metavar="N", type=_OPTIONAL, default=0, help=f"Batches of {BATCH_SIZE} a learner takes a second.")
@_option("--weights-mb", metavar="N", type=_OPTIONAL, default=0, help=f"MB published every {PUBLISH_SECONDS} s.")
@options.connect
@options.key
@options.timeout
@options.as_json
def bench(as_json: bool, **flags: Any) -> None:
    """Put a broker under load, and report how it copes.

    It works in a namespace of its own, which it empties at the end. It exits 1 if a write was lost.

    \b
    Example: tensorbroker bench --connections 100 --rate 20000 --batches 10
    """
    from tensorbroker.cli.bench.report import as_text
    from tensorbroker.cli.bench.runner import run_load

    load = {name: flags.pop(name) for name in LoadPlan.__dataclass_fields__}
    namespace = f"bench-{secrets.token_hex(4)}"
    # The flags that are left are the connection's. The actors stand for other hosts, so they share no memory.
    connect = functools.partial(tb.connect, **flags, namespace=namespace, shm=False)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    report = run_load(LoadPlan(**load), connect, namespace)
    click.echo(json.dumps(report, indent=2) if as_json else as_text(report))
    if report["lost"]:
        raise SystemExit(1)
