"""`tensorbroker inspect`."""

import contextlib
import json
from pathlib import Path
from typing import Any

import click

from tensorbroker._errors import Invalid, quote
from tensorbroker.cli import options


@click.command()
@click.argument(
    "folder", metavar="[DIR]", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option("--namespace", help="Only this namespace.")
@click.option("--name", help="Only the resources of this name.")
@click.option(
    "--items", metavar="N", type=click.IntRange(0), default=3, show_default=True, help="Items to show of each."
)
@click.option("--check", is_flag=True, help="Check every checksum of a running broker's files too.")
@click.option(
    "--export", metavar="FILE.npz", type=click.Path(dir_okay=False, path_type=Path), help="Save all the data."
)
@options.connect
@options.key
@options.timeout
@options.as_json
def inspect(
    folder: Path | None, namespace: str | None, name: str | None, items: int, export: Path | None, **flags: Any
) -> None:
    """Look at a running broker, or at a stopped one's DIR.

    It changes nothing, and exits 1 if it finds damage.

    \b
    Example: tensorbroker inspect data --name experience --export experience.npz
    """
    from tensorbroker.cli.inspect import archive, report, sources

    check, as_json = flags.pop("check"), flags.pop("as_json")  # The flags that are left are the connection's.
    if folder is not None and flags["address"] is not None:
        raise click.UsageError("give DIR or --connect, not both")
    source = sources.Running(**flags) if folder is None else sources.Stopped(folder)
    with contextlib.closing(source):
        resources = [
            resource
            for resource in source.survey(namespace)
            if namespace in (None, resource["namespace"]) and name in (None, resource["name"])
        ]
        if not resources and (name or namespace):
            raise Invalid(f"there is nothing named {quote(name or namespace)}")
        checked = source.check() if check or folder else None
        if export is not None:
            archive.write(export, source, resources)
        found = [{**resource, "items": report.preview(source, resource, items)} for resource in resources]
    findings = {"resources": found, "check": checked}
    click.echo(json.dumps(findings, indent=2) if as_json else "\n".join(report.lines(findings)))
    if checked and checked["damage"]:
        raise click.exceptions.Exit(1)
