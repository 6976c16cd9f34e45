"""How a run is going: a live panel on a terminal, and plain lines anywhere else."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rich.console import Console
from rich.live import Live
from rich.panel import Panel
from rich.table import Table

LINE_SECONDS = 5.0
_BARS = "▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class Point:
    """A run at one moment."""

    seconds: float = 0.0
    env_steps: int = 0
    updates: int = 0
    actor_return: float | None = None
    eval_return: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)


Show = Callable[[Point, list[float]], None]
"""Takes the run as it is now, and the scores of all evaluations so far."""


@contextlib.contextmanager
def display(title: str, start: Point, console: Console | None = None) -> Iterator[Show]:
    console = console or Console()
    if console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda now, scores: live.update(_panel(title, _fields(now, start), scores), refresh=True)
        return

    last = start

    def print_line(now: Point, scores: list[float]) -> None:
        nonlocal last
        if now.seconds - last.seconds >= LINE_SECONDS:
            console.out("  ".join(f"{name} {text}" for name, text in _fields(now, last).items()), highlight=False)
            last = now

    console.out(title, highlight=False)
    yield print_line


def _fields(now: Point, since: Point) -> dict[str, str]:
    seconds = max(now.seconds - since.seconds, 1e-9)
    fields = {
        "seconds": f"{now.seconds:,.0f}",
        "env_steps": f"{now.env_steps:,} ({(now.env_steps - since.env_steps) / seconds:,.0f}/s)",
        "updates": f"{now.updates:,} ({(now.updates - since.updates) / seconds:,.1f}/s)",
    }
    returns = {"actor_return": now.actor_return, "eval_return": now.eval_return}
    fields |= {name: f"{value:,.1f}" for name, value in returns.items() if value is not None}
    return fields | {name: f"{value:.3g}" for name, value in now.metrics.items()}


def _panel(title: str, fields: dict[str, str], scores: list[float]) -> Panel:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", min_width=12)
    table.add_column(min_width=40)
    for name, text in fields.items():
        table.add_row(name, text)
    if scores:
        table.add_row("evaluations", _sparkline(scores[-40:]), style="green")
    return Panel(table, title=title, title_align="left", expand=False)


def _sparkline(values: list[float]) -> str:
    low, span = min(values), (max(values) - min(values)) or 1.0
    return "".join(_BARS[round((value - low) / span * (len(_BARS) - 1))] for value in values)
