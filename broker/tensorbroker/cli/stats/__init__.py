"""`tensorbroker stats`."""

import contextlib
import functools
import json
from typing import Any

import click

from tensorbroker.cli import options


@click.command()
@click.option("--watch", is_flag=True, help="Keep it up to date until Ctrl-C. With --json, print a line each time.")
@click.option("--interval", type=options.TIME, default="1s", show_default=True, help="How often --watch asks.")
@click.option("--namespace", help="Only this namespace.")
@click.option("--offset", metavar="N", type=click.IntRange(0), default=0, help="Skip this many clients.")
@click.option(
    "--limit", metavar="N", type=click.IntRange(0, 1000), help="Clients to list.  [default: 20, or 100 with --json]"
)
@options.connect
@options.key
@options.timeout
@options.as_json
def stats(
    watch: bool, interval: float, namespace: str | None, offset: int, limit: int | None, as_json: bool, **broker: Any
) -> None:
    """Show what is wrong, what a broker holds, and how fast it moves.

    \b
    Example: tensorbroker stats --connect 127.0.0.1:5555 --watch
    """
    from tensorbroker.cli.stats import output, report, watching
    from tensorbroker.client.client import connect

    if not 0.01 <= interval <= 86_400:
        raise click.BadParameter("it must be from 0.01 s to a day", param_hint="--interval")
    if limit is None:
        limit = 100 if as_json else 20
    ends_quietly = contextlib.suppress(KeyboardInterrupt) if watch else contextlib.nullcontext()
    with ends_quietly, connect(**broker, name="tensorbroker stats", shm=False) as client, output.until_closed():
        ask = functools.partial(client.stats, namespace=namespace, offset=offset, limit=limit)
        if watch:
            watching.watch(ask, interval, as_json=as_json)
        elif as_json:
            output.write(json.dumps(ask(), indent=2))
        else:
            output.show(report.of(ask()))
