"""`tensorbroker serve` and `tensorbroker stop`."""

import os
from typing import Any

import click

from tensorbroker.cli import options
from tensorbroker.config.options import OPTIONS, Config

_QUOTA = click.Option(["--quota", "quotas"], multiple=True, help=OPTIONS["quotas"].help, metavar="PATTERN=SIZE")
_FLAGS = [_QUOTA if name == "quotas" else options.serve_flag(name) for name, option in OPTIONS.items() if option.help]
_CHECK = click.Option(["--check"], is_flag=True, help="Print the settings and their sources, and start nothing.")
_DAEMON = click.Option(["--daemon"], is_flag=True, help="Run in the background, and return once the broker serves.")
_FLAGS.insert([flag.name for flag in _FLAGS].index("pid_file"), _DAEMON)


@click.command(params=[options.CONFIG, _CHECK, *_FLAGS])
def serve(check: bool, daemon: bool, **flags: Any) -> None:
    """Run a broker until it is stopped.

    A flag wins over its variable, such as TENSORBROKER_MAX_MEMORY, and that over the --config file.

    \b
    Examples:
      tensorbroker serve --max-memory 8GB
      tensorbroker serve --config broker.toml --daemon
      tensorbroker serve --quota 'exp-*=50GB' --check
    """
    from tensorbroker.cli.lifecycle import Lifecycle
    from tensorbroker.config.sources import gather, split_limits, split_quotas

    flags["limits"] = split_limits(flags["limits"]) or None
    flags["quotas"] = split_quotas(flags["quotas"]) or None
    if check:
        from tensorbroker.cli.check import check_setup

        check_setup(gather(flags, os.environ, daemon=daemon))
        return
    if daemon:
        _in_background(flags)
        return
    setup = gather(flags, os.environ)
    # A log collector merges both streams, and expects only JSON.
    quiet = setup.config.log_format == "json" and not setup.config.log_file
    lifecycle = Lifecycle(setup, systemd=os.environ.get("NOTIFY_SOCKET"))
    lifecycle.run(lambda config: None if quiet else click.echo(banner(config)))


def banner(config: Config) -> str:
    role = f"relaying {config.upstream.url()}" if config.upstream else "serving"
    return f"{role} on {config.bind.url()}, with a live page at {config.http.reachable().url('http')}/"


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


@click.command(params=[options.serve_flag("pid_file"), options.CONFIG])
@options.any_timeout(default="60s", help="How long to wait for it.")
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
