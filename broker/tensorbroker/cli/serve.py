"""`tensorbroker serve`."""

import os
from typing import TYPE_CHECKING, Any

import click

from tensorbroker.cli import options
from tensorbroker.config import LOG_FORMATS, LOG_LEVELS
from tensorbroker.net.address import DEFAULT

if TYPE_CHECKING:
    from tensorbroker.config.options import Config


@click.command()
@options.config
@click.option("--bind", metavar="ADDRESS", help=f"Where clients connect.  [default: {DEFAULT}]")
@click.option("--pub", metavar="ADDRESS", help="Where weights are published.  [default: a free port beside --bind]")
@click.option("--http", metavar="ADDRESS", help="Where the live page and the stats are.  [default: 127.0.0.1:5557]")
@click.option("--http-token-file", metavar="FILE", type=options.FILE, help="Holds a token that HTTP requests need.")
@click.option("--max-memory", metavar="SIZE", help="The most data to hold, such as 8GB.  [default: 3/4 of memory]")
@click.option("--lease", metavar="TIME", help="Silence after which a client is lost.  [default: 30s]")
@click.option(
    "--limit", "limits", metavar="NAME=AMOUNT", multiple=True, help="Change a limit, such as value_bytes=1GB."
)
@click.option("--data-dir", metavar="DIR", type=options.DIR, help="Keep everything here, so that it survives a crash.")
@click.option(
    "--fsync",
    type=click.Choice(["never", "second", "always"]),
    help="How often the data is forced to disk, against a power loss.  [default: never]",
)
@click.option("--salvage", is_flag=True, help="Start from all that can be read of a damaged --data-dir.")
@click.option("--keys", metavar="DIR", type=options.DIR, help="Encrypt, and admit only clients that `keygen` allowed.")
@click.option(
    "--insecure", is_flag=True, default=None, help="Allow addresses that other hosts can reach, with no keys or token."
)
@click.option("--upstream", metavar="ADDRESS", help="Be a relay of the broker at this address.")
@click.option(
    "--upstream-key", metavar="FILE", type=options.FILE, help="That broker's client.key.  [default: $TENSORBROKER_KEY]"
)
@click.option("--daemon", is_flag=True, help="Run in the background, and return once the broker serves.")
@options.pid_file
@click.option(
    "--log-file", metavar="FILE", type=options.FILE, help="[default: standard error; a daemon's is beside its pid file]"
)
@click.option("--log-format", type=click.Choice(LOG_FORMATS), help="One line for each record.  [default: text]")
@click.option("--log-level", type=click.Choice(LOG_LEVELS, case_sensitive=False), help="[default: info]")
def serve(daemon: bool, **flags: Any) -> None:
    """Run a broker until it is stopped.

    A flag wins over its variable, such as TENSORBROKER_MAX_MEMORY, and that over the --config file.

    \b
    Examples:
      tensorbroker serve --max-memory 8GB
      tensorbroker serve --config broker.toml --daemon
    """
    from tensorbroker.config.sources import parse_limits

    flags["limits"] = parse_limits(flags["limits"]) or None
    (_in_background if daemon else _in_foreground)(flags)


def banner(config: "Config") -> str:
    role = f"relaying {config.upstream.url()}" if config.upstream else "serving"
    return f"{role} on {config.bind.url()}, with a live page at {config.http.reachable().url('http')}/"


def _in_foreground(flags: dict[str, Any]) -> None:
    from tensorbroker.cli.lifecycle import Lifecycle
    from tensorbroker.config.sources import gather

    setup = gather(flags, os.environ)
    quiet = setup.log_format == "json" and not setup.log_file  # a collector merges both streams, and wants only JSON
    lifecycle = Lifecycle(setup, systemd=os.environ.get("NOTIFY_SOCKET"))
    lifecycle.run(lambda config: None if quiet else click.echo(banner(config)))


def _in_background(flags: dict[str, Any]) -> None:
    from tensorbroker.server import spawn

    process = spawn.spawn(daemon=True)
    try:
        report = spawn.instruct(process, flags)
    except BaseException:
        process.terminate()
        process.wait()
        raise
    for warning in report["warnings"]:
        click.echo(options.escaped(f"Warning: {warning}"), err=True)
    click.echo(report["banner"])
    click.echo(options.escaped(f"running as pid {report['pid']}, and logging to {report['log_file']}"))
