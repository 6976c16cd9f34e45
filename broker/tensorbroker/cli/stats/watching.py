"""`stats --watch`: a screen that redraws itself, or else one report or line of JSON after another."""

import json
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.live import Live
from rich.segment import Segment
from rich.text import Text

from tensorbroker._errors import Unavailable
from tensorbroker.cli.stats import output, report
from tensorbroker.cli.stats.grid import Figures, plain


def watch(ask: Callable[[], Figures], interval: float, *, as_json: bool) -> None:
    ticks = _ticks(ask, interval)
    if as_json:
        for tick in ticks:
            output.write(json.dumps(tick))
    elif sys.stdout.isatty() and not output.console().is_dumb_terminal:
        _redraw(ticks)
    else:
        for tick in ticks:
            output.show(Group(Text(time.strftime("--- %Y-%m-%d %H:%M:%S")), _content(tick)))


def _ticks(ask: Callable[[], Figures], interval: float) -> Iterator[Figures]:
    """Yields the stats once an interval, or an `error` while the broker is gone."""
    while True:
        due = time.monotonic() + interval
        try:
            yield ask()
        except Unavailable as error:
            yield {"error": str(error)}
        time.sleep(max(0.0, due - time.monotonic()))


def _content(tick: Figures) -> RenderableType:
    if "error" in tick:
        return Text.assemble(("The broker is gone: ", "bold red"), plain(tick["error"]), ". Waiting for it.")
    return report.of(tick)


def _redraw(ticks: Iterator[Figures]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM must restore the terminal, as Ctrl-C does.
    with Live(Text("Connecting..."), console=output.console(), screen=True, auto_refresh=False) as live:
        for tick in ticks:
            live.update(_Screenful(_content(tick)), refresh=True)


@dataclass(frozen=True)
class _Screenful:
    """As much as fits, and a last line that says how much did not."""

    content: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = console.render_lines(self.content, options.reset_height(), pad=False)
        room = console.height - 1
        for line in lines[:room]:
            yield from (*line, Segment.line())
        hint = f"{len(lines) - room:,} more lines: try --namespace or --limit. " if len(lines) > room else ""
        yield Text(f"{hint}Ctrl-C to quit", "dim", no_wrap=True, end="")
