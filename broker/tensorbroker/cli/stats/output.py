"""Standard output, which may be a terminal, a file in any encoding, or a pipe that closes."""

import contextlib
import os
import sys
from collections.abc import Iterator

import click
from rich.console import Console, RenderableType

_UNLIMITED = 1000  # A file or a pipe gets this width, so that no column is dropped.


class _Closed(Exception):
    """Nobody reads any more."""


def console() -> Console:
    """A console that prints text as it is, with no markup."""
    width = None if sys.stdout.isatty() or "COLUMNS" in os.environ else _UNLIMITED
    return Console(markup=False, emoji=False, highlight=False, width=width)


def show(content: RenderableType) -> None:
    screen = console()
    with screen.capture() as captured:
        screen.print(content)
    write("\n".join(line.rstrip() for line in captured.get().splitlines()))


def write(text: str) -> None:
    try:
        click.echo(encodable(text))
    except OSError as error:
        if isinstance(error, BrokenPipeError) or sys.platform == "win32":  # On Windows a closed pipe is EINVAL.
            raise _Closed from None
        raise


def encodable(text: str) -> str:
    """Escapes what the output's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


@contextlib.contextmanager
def until_closed() -> Iterator[None]:
    """A reader that has seen enough, as `head` does, is no error."""
    try:
        yield
    except _Closed:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # The flush at exit would fail again.
