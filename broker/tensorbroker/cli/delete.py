"""`tensorbroker delete`."""

import difflib
from collections.abc import Collection
from typing import Any

import click

from tensorbroker._errors import Invalid, quote
from tensorbroker.cli import options

_KINDS = "replay", "queue", "store", "weights"  # The protocol's list would cost `--help` the import of NumPy.


@click.command()
@click.option("--namespace", metavar="NAME", required=True, help="The namespace. It has no default.")
@click.option("--name", metavar="RESOURCE", help="Only the table, queue, store or weights of this name.")
@click.option("--kind", type=click.Choice(_KINDS), help="Which of them, if several have that name.")
@options.connect
@options.key
@options.timeout
def delete(namespace: str, name: str | None, kind: str | None, **broker: Any) -> None:
    """Delete a namespace, or one resource in it, and say what that freed.

    It does not ask first. Clients that still run may create what it deleted again.

    \b
    Example: tensorbroker delete --namespace old-run --name experience
    """
    from tensorbroker.cli import brokers
    from tensorbroker.cli.stats import output, units

    if kind is not None and name is None:
        raise click.UsageError("--kind needs --name")
    for flag, given in ("--namespace", namespace), ("--name", name):
        if given == "":  # A script's unset variable must not widen what is deleted.
            raise click.BadParameter("it is empty", param_hint=flag)
    with brokers.connect("delete", namespace=namespace, **broker) as client:
        if namespace not in (found := brokers.namespaces(client, namespace)):
            raise Invalid(f"there is no namespace {quote(namespace)}{_nearest(namespace, brokers.namespaces(client))}")
        held, what = found[namespace], f"namespace {quote(namespace)}"
        if name is None:
            count = len(held["resources"])
            what, freed = f"{what}, with {count:,} resource{'s' * (count != 1)},", held["bytes"]
        else:
            kind = _kind_of(name, kind, held["resources"], what)
            what, freed = f"{kind} {quote(name)} of {what}", held["resources"][kind, name]
        client._connector.brokers.remove(kind, name or "", None)
    with output.until_closed():
        output.write(options.escaped(f"deleted {what} and freed {units.size(freed)}"))
    if count := held["clients"]:
        who = "1 client is" if count == 1 else f"{count:,} clients are"
        click.echo(f"{who} still connected to the namespace, and may create it again", err=True)


def _kind_of(name: str, kind: str | None, resources: Collection[tuple[str, str]], owner: str) -> str:
    """The kind of the one resource that the flags name."""
    kinds = [each for each in _KINDS if (each, name) in resources]
    if kind in kinds or (kind is None and len(kinds) == 1):
        return kind or kinds[0]
    if kind is None and kinds:
        raise Invalid(f"{owner} has several resources named {quote(name)}; choose one with --kind {'|'.join(kinds)}")
    if kinds:
        raise Invalid(f"{owner} has no {kind} {quote(name)}; that name is of kind {' and '.join(kinds)}")
    names = {other for each, other in resources if kind in (None, each)}
    raise Invalid(f"{owner} has no {kind or 'resource'} {quote(name)}{_nearest(name, names)}")


def _nearest(name: str, names: Collection[str]) -> str:
    """The end of a sentence, or nothing if there are no names."""
    folded = {other.casefold(): other for other in sorted(names)}
    found = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0)
    return f"; the nearest name is {quote(folded[found[0]])}" if found else ""
