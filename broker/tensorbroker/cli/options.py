"""What several commands share.

A command's module imports NumPy, ZeroMQ and rich only once it runs, so that help and completion are quick.
"""

import contextlib

import click

from tensorbroker._errors import Invalid
from tensorbroker.config.parsing import parse_seconds


def _time(given: str) -> float:
    with contextlib.suppress(ValueError):
        if float(given) >= 0:
            return float(given)
    try:
        return parse_seconds("it", given)
    except Invalid as error:
        raise click.BadParameter(str(error)) from None


TIME, FILE, DIR = _time, click.Path(dir_okay=False), click.Path(file_okay=False)

config = click.option("--config", metavar="FILE", type=FILE, help="A TOML file of options, tables and queues.")
pid_file = click.option(
    "--pid-file", metavar="FILE", type=FILE, help="[default for a daemon: ~/.local/state/tensorbroker/HOST.pid]"
)
connect = click.option(
    "--connect", "address", metavar="ADDRESS", help="The broker.  [default: $TENSORBROKER_ADDRESS or 127.0.0.1:5555]"
)
key = click.option(
    "--key", metavar="FILE", type=FILE, help="The client.key of a broker with keys.  [default: $TENSORBROKER_KEY]"
)
timeout = click.option(
    "--timeout",
    metavar="TIME",
    type=TIME,
    default="5s",
    show_default=True,
    help="How long the broker may be unreachable.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def printable(text: str) -> str:
    """Users' text, escaped if a terminal would act on it."""
    return text if text.isprintable() else repr(text)


def escaped(text: str) -> str:
    """A whole message as one line, with whatever a terminal would act on spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
