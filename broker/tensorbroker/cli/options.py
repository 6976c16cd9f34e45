"""The flags that several commands share, and the escaping of what they print.

A command's module imports NumPy, ZeroMQ and rich only once it runs, so that help and completion are quick.
"""

import contextlib
import functools

import click

from tensorbroker._errors import Invalid
from tensorbroker.config.options import OPTIONS
from tensorbroker.config.parsing import Choice, parse_bool, parse_seconds


def _time(given: str) -> float:
    with contextlib.suppress(ValueError):
        if float(given) >= 0:
            return float(given)
    try:
        return parse_seconds("it", given)
    except Invalid as error:
        raise click.BadParameter(str(error)) from None


TIME = _time
_FILE, _DIR = click.Path(dir_okay=False), click.Path(file_okay=False)


def serve_flag(name: str) -> click.Option:
    """The flag for a field of `Config`. It has no default of its own, so that a variable or a file can set it."""
    parse, text, metavar, default = OPTIONS[name]
    flag = functools.partial(click.Option, help=text and text.format(default), metavar=metavar)
    spelling = f"--{name.replace('_', '-')}"
    if name == "limits":
        return flag(["--limit", name], multiple=True)
    if parse is parse_bool:
        return flag([spelling], is_flag=True, default=None)
    if isinstance(parse, Choice):
        return flag([spelling], type=click.Choice(parse.words, case_sensitive=name != "log_level"))
    return flag([spelling], type={"FILE": _FILE, "DIR": _DIR}.get(metavar or ""))


CONFIG = click.Option(["--config"], metavar="FILE", type=_FILE, help="A TOML file of options, tables and queues.")
connect = click.option(
    "--connect", "address", metavar="ADDRESS", help="The broker.  [default: $TENSORBROKER_ADDRESS or 127.0.0.1:5555]"
)
key = click.option(
    "--key", metavar="FILE", type=_FILE, help="The client.key of a broker with keys.  [default: $TENSORBROKER_KEY]"
)
any_timeout = functools.partial(click.option, "--timeout", metavar="TIME", type=TIME, show_default=True)
timeout = any_timeout(default="5s", help="How long the broker may be unreachable.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def printable(text: str) -> str:
    """Users' text, escaped if a terminal would act on it."""
    return text if text.isprintable() else repr(text)


def escaped(text: str) -> str:
    """A whole message as one line, with whatever a terminal would act on spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
