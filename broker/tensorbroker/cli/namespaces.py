"""`tensorbroker namespaces`."""

import json
from typing import Any

import click

from tensorbroker.cli import options


@click.command()
@options.connect
@options.key
@options.timeout
@options.as_json
def namespaces(as_json: bool, **broker: Any) -> None:
    """List the namespaces, with their bytes, clients and idle time.

    Given several addresses, it adds up the shards.

    \b
    Example: tensorbroker namespaces --connect 127.0.0.1:5555
    """
    from tensorbroker.cli import brokers
    from tensorbroker.cli.stats import output, units
    from tensorbroker.cli.stats.grid import Grid, GridColumn

    with brokers.connect("namespaces", **broker) as client:
        found = {
            name: {**held, "resources": len(held["resources"])} for name, held in brokers.namespaces(client).items()
        }
    columns = [
        GridColumn("namespace", lambda row: row["name"], words=True),
        GridColumn("bytes", lambda row: units.size(row["bytes"])),
        GridColumn("quota", lambda row: "" if row["quota"] is None else units.size(row["quota"])),
        GridColumn("resources", lambda row: units.count(row["resources"]), rank=2),
        GridColumn("clients", lambda row: units.count(row["clients"])),
        GridColumn("idle", lambda row: units.duration(row["idle"])),
        GridColumn("run", lambda row: "finished" * row["finished"], rank=1, words=True),
    ]
    with output.until_closed():
        if as_json:
            output.write(json.dumps(found, indent=2))
        elif found:
            output.show(Grid(columns, [{"name": name, **held} for name, held in found.items()]))
        else:
            output.write("there are no namespaces")
