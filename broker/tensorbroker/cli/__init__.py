"""The `tensorbroker` command. Other packages add subcommands through the `tensorbroker.commands` entry points."""

import errno
import functools
from typing import TYPE_CHECKING, Any

import click

from tensorbroker._errors import Error
from tensorbroker.cli.backup import backup
from tensorbroker.cli.bench import bench
from tensorbroker.cli.delete import delete
from tensorbroker.cli.inspect import inspect
from tensorbroker.cli.keygen import keygen
from tensorbroker.cli.namespaces import namespaces
from tensorbroker.cli.options import escaped
from tensorbroker.cli.serve import serve, stop
from tensorbroker.cli.stats import stats

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_INTERRUPTED = 130  # A shell gives this exit code for Ctrl-C.


@functools.cache
def _plugins() -> dict[str, "EntryPoint"]:
    from importlib.metadata import entry_points

    return {plugin.name: plugin for plugin in entry_points(group="tensorbroker.commands")}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *sorted(_plugins())]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.commands:
            return self.commands[cmd_name]
        return _plugins()[cmd_name].load() if cmd_name in _plugins() else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException("\n".join(map(escaped, str(error).split("\n")))) from None
        except OSError as error:
            if error.errno == errno.EPIPE:  # Click itself ends quietly when a pipe closes, as under `| head`.
                raise
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            raise click.ClickException(escaped(message)) from None
        except KeyboardInterrupt:
            click.echo("\nAborted!", err=True)
            raise click.exceptions.Exit(_INTERRUPTED) from None


@click.group(
    cls=_Commands,
    commands=[serve, stop, stats, namespaces, inspect, delete, backup, keygen, bench],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="tensorbroker")
def main() -> None:
    """Replay tables, queues, a tensor store and weights, between actors and their learners.

    \b
    Example:
      tensorbroker serve --daemon
      tensorbroker stats
      tensorbroker stop

    \b
    Completion, for bash (or zsh_source):
      eval "$(_TENSORBROKER_COMPLETE=bash_source tensorbroker)"
    """
