"""`tensorbroker stop`."""

import os
from typing import Any

import click

from tensorbroker.cli import options


@click.command(params=[options.serve_flag("pid_file"), options.CONFIG])
@click.option(
    "--timeout", metavar="TIME", type=options.TIME, default="60s", show_default=True, help="How long to wait for it."
)
def stop(timeout: float, **flags: Any) -> None:
    """Stop a daemon, and wait until it has ended.

    It first answers what has arrived, and writes out its data. It is no error if none is running.

    \b
    Example: tensorbroker serve --daemon && tensorbroker stop
    """
    from tensorbroker.cli import pidfile
    from tensorbroker.config import sources

    path = sources.pid_file_of(flags, os.environ)
    was_running = pidfile.stop(path, timeout)
    click.echo("stopped" if was_running else options.escaped(f"no broker is running with the pid file {path}"))
