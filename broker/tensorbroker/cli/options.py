"""What several commands share."""

import click

connect = click.option(
    "--connect", "address", metavar="ADDRESS", help="The broker.  [default: $TENSORBROKER_ADDRESS or 127.0.0.1:5555]"
)
key = click.option("--key", metavar="FILE", help="The client.key of a broker with keys.  [default: $TENSORBROKER_KEY]")
timeout = click.option(
    "--timeout", metavar="SECONDS", default=5.0, show_default=True, help="How long the broker may be unreachable."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def printable(text: str) -> str:
    """Users' text, escaped if a terminal would act on it."""
    return text if text.isprintable() else repr(text)
