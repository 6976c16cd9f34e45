"""`tensorbroker stats`."""

import json
from typing import Any

import click

from tensorbroker.cli import options
from tensorbroker.client.client import connect

_RATES = {  # the two rates that say most of each kind
    "replay": ("insert_rate", "sample_rate"),
    "queue": ("put_rate", "ack_rate"),
    "store": ("write_rate", "read_rate"),
    "weights": ("publish_rate", None),
}


@click.command()
@options.connect
@options.key
@options.timeout
@options.as_json
def stats(address: str | None, key: str | None, timeout: float, as_json: bool) -> None:
    """Show what a broker holds, and how fast it moves.

    Example: tensorbroker stats --connect 127.0.0.1:5555 --json
    """
    with connect(address, name="tensorbroker stats", key=key, timeout=timeout, shm=False) as client:
        snapshot = client.stats()
    if as_json:
        click.echo(json.dumps(snapshot, indent=2))
    else:
        _print_table(snapshot)


def _print_table(snapshot: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.filesize import decimal
    from rich.table import Table

    table = Table("namespace", "kind", "name", box=None)
    for heading in "size", "bytes", "in/s", "out/s", "waiting":
        table.add_column(heading, justify="right")
    for namespace, kinds in snapshot["namespaces"].items():
        for kind, rates in _RATES.items():
            for name, figures in kinds[kind].items():
                size = f"v{figures['version']}" if kind == "weights" else f"{figures['size']:,}"
                speeds = (f"{figures[rate]:,.1f}" if rate else "" for rate in rates)
                names = map(options.printable, (namespace, kind, name))
                table.add_row(*names, size, decimal(figures["bytes"]), *speeds, str(figures["waiting"]))
    broker, console = snapshot["broker"], Console(markup=False, emoji=False, highlight=False)
    console.print(
        f"up {broker['uptime']:,.0f} s, {len(snapshot['clients']):,} clients, "
        f"{decimal(broker['bytes'])} of {decimal(broker['max_memory'])}"
    )
    if table.rows:
        console.print(table)
