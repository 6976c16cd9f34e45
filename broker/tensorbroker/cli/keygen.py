"""`tensorbroker keygen`."""

from pathlib import Path

import click


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--add", metavar="NAME", help="Allow one more client, and write its DIR/NAME.key.")
@click.option(
    "--namespace",
    "namespaces",
    metavar="PATTERN",
    multiple=True,
    help="Confine the added key to the namespaces that match, such as 'alice-*'. It can be repeated.",
)
@click.option("--read-only", is_flag=True, help="Let the added key do nothing that others would notice.")
@click.option("--revoke", metavar="NAME", help="Shut a client out. A running broker drops it within a second.")
def keygen(folder: Path, add: str | None, namespaces: tuple[str, ...], read_only: bool, revoke: str | None) -> None:
    """Write the keys of a broker and its clients.

    DIR/client.key is all that a client needs. Nothing is ever overwritten.

    \b
    Example: tensorbroker keygen keys && tensorbroker serve --keys keys
    """
    from tensorbroker.server.auth import Keyring

    if add is None and (namespaces or read_only):
        raise click.UsageError("--namespace and --read-only describe a new key, and so need --add NAME")
    keyring = Keyring(folder)
    try:
        if add is None and revoke is None:
            click.echo(f"wrote {keyring.create()}; serve with --keys {folder}, and give clients that one file")
        if add is not None:
            click.echo(f"wrote {keyring.add(add, namespaces, read_only=read_only)}")
        if revoke is not None:
            keyring.revoke(revoke)
            click.echo(f"revoked {revoke}")
    except OSError as error:
        raise click.ClickException(f"cannot write {error.filename}: {error.strerror}") from None
