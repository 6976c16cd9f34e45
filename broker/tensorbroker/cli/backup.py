"""`tensorbroker backup`."""

import contextlib
import itertools
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tensorbroker._errors import quote
from tensorbroker.cli import options

if TYPE_CHECKING:
    from tensorbroker.client.connection import Connection

_REPORT_SECONDS = 5.0  # Where there is no terminal, a line of progress is printed so often.

Show = Callable[[float, str], None]
"""Is given the share that is done, and the bytes written in words."""


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@options.connect
@options.key
@options.timeout
def backup(folder: Path, **broker: Any) -> None:
    """Copy a running broker's data into a new DIR, without pausing it.

    Each resource is as it was at one moment, and `serve --data-dir DIR` restores them. Given several addresses, it
    writes DIR/shard-0, DIR/shard-1 and so on.

    \b
    Example: tensorbroker backup backups/monday --connect 127.0.0.1:5555
    """
    from tensorbroker.cli import brokers
    from tensorbroker.journal.backup_folder import Destination
    from tensorbroker.journal.folder import SHARDED

    with _sigterm_interrupts(), Destination(folder) as whole, brokers.connect("backup", **broker) as client:
        connections = brokers.connections(client)
        for connection in connections:  # A shard that is down is found before any other is copied.
            connection.connected(None)
        if len(connections) == 1:
            summary, marker = _copy(connections[0], folder)
            whole.finish(marker)
            lines = [summary]
        else:
            lines = []
            for index, connection in enumerate(connections):
                with Destination(folder / f"shard-{index}") as own:
                    summary, marker = _copy(connection, own.path)
                    own.finish(marker)
                lines.append(summary)
            whole.finish(SHARDED)
    click.echo("\n".join(map(options.escaped, lines)))


def _copy(connection: "Connection", path: Path) -> tuple[str, str]:
    """Returns what to tell the user, and the folder's marker."""
    from tensorbroker.cli.stats import units
    from tensorbroker.journal.backup_folder import FolderWriter
    from tensorbroker.journal.folder import marker_of

    with contextlib.closing(FolderWriter(path)) as writer, _progress(options.escaped(str(path))) as show:
        for number in itertools.count():
            call = connection.call({"op": "broker.backup", "part": number})
            writer.add(call.result, call.received)
            show(call.result["progress"], units.size(writer.size))
            if call.result.get("last"):
                break
        writer.finish()
    for namespace, kind, name in call.result["missed"]:
        click.echo(
            f"{kind} {quote(name)} of namespace {quote(namespace)} was removed meanwhile, and is left out", err=True
        )
    held = f"{writer.resources:,} resource{'s' * (writer.resources != 1)}"
    return f"wrote {path}: {held}, {units.size(writer.size)}", marker_of(writer.format)


@contextlib.contextmanager
def _progress(title: str) -> Iterator[Show]:
    """A bar on a terminal, and else a line now and then."""
    if sys.stderr.isatty():
        from rich import console, markup, progress

        columns = *progress.Progress.get_default_columns(), progress.TextColumn("{task.fields[size]}")
        with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
            task = bar.add_task(markup.escape(title), total=1, size="")
            yield lambda done, size: bar.update(task, completed=done, size=size)
        return
    due = time.monotonic() + _REPORT_SECONDS

    def show(done: float, size: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _REPORT_SECONDS
            click.echo(f"{title}: {done:.0%}, {size}", err=True)

    yield show


@contextlib.contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    """A backup that a scheduler ends then cleans up, as it does at Ctrl-C."""
    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield
