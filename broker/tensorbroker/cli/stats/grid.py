"""A table that fits any terminal: it cuts long names, then drops its least telling columns, and never cuts a figure."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from tensorbroker.cli.options import escaped
from tensorbroker.cli.stats.output import encodable

Figures = dict[str, Any]

_GAP = "  "
_NAME_WIDTHS = (80, 40, 24)  # Names are cut to each of these widths in turn before any column is dropped.


def plain(text: str) -> str:
    """Someone else's text, safe to print."""
    return encodable(escaped(text))


@dataclass(frozen=True)
class GridColumn:
    heading: str
    cell: Callable[[Figures], str]
    rank: int = 0  # The column of the highest rank is dropped first, and one of rank 0 never is.
    words: bool = False  # A column of words is aligned to the left, and may be cut.


@dataclass(frozen=True)
class Grid:
    columns: Sequence[GridColumn]
    rows: Sequence[Figures]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        cells = {column: [plain(column.cell(row)) for row in self.rows] for column in self.columns}
        needs = {column: max(map(cell_len, [column.heading, *cells[column]])) for column in cells if any(cells[column])}
        widths = _fit(needs, options.max_width)
        cut = "~" if options.ascii_only else "…"

        def line(texts: Iterable[str]) -> str:
            return _GAP.join(_pad(text, *place, cut) for text, place in zip(texts, widths.items(), strict=True))

        # The rows are plain lines, since a rich Table takes seconds for a few thousand rows.
        headings, title = line(column.heading for column in widths), len(self.columns[0].heading)
        yield Text.assemble((headings[:title], "bold"), (headings[title:], "dim"), no_wrap=True)
        rows = zip(*(cells[column] for column in widths), strict=True)
        yield Text("\n".join(line(cell or "-" for cell in row) for row in rows), no_wrap=True)


def _pad(text: str, column: GridColumn, width: int, cut: str) -> str:
    if not column.words:
        return text.rjust(width)
    return set_cell_size(text, width) if cell_len(text) <= width else set_cell_size(text, width - 1) + cut


def _fit(needs: dict[GridColumn, int], room: int) -> dict[GridColumn, int]:
    """The columns that stay, and their widths."""

    def excess() -> int:
        return sum(widths.values()) + len(_GAP) * (len(widths) - 1) - room

    for most in (room, *_NAME_WIDTHS):
        widths = {column: min(width, most) if column.words else width for column, width in needs.items()}
        if excess() <= 0:
            return widths
    for column in sorted(widths, key=lambda column: -column.rank):
        if column.rank and excess() > 0:
            del widths[column]
    name = next(iter(widths))
    widths[name] = max(4, widths[name] - max(0, excess()))
    return widths
