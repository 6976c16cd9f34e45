"""The `tensorbroker` command. Other packages add subcommands through the `tensorbroker.commands` entry points."""

from importlib.metadata import entry_points
from typing import Any

import click

from tensorbroker._errors import Error
from tensorbroker.cli.bench import bench
from tensorbroker.cli.inspect import inspect
from tensorbroker.cli.keygen import keygen
from tensorbroker.cli.serve import serve
from tensorbroker.cli.stats import stats

_PLUGINS = "tensorbroker.commands"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *sorted(entry_points(group=_PLUGINS).names)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.commands:
            return self.commands[cmd_name]
        return next((plugin.load() for plugin in entry_points(group=_PLUGINS, name=cmd_name)), None)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands,
    commands=[serve, stats, inspect, keygen, bench],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="tensorbroker")
def main() -> None:
    """Replay tables, queues, a tensor store and weights, between actors and their learners."""
