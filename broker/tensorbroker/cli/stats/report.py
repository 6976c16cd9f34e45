"""The stats as text: the diagnosis, the broker, each namespace, and the clients."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tensorbroker.cli.stats import columns, units
from tensorbroker.cli.stats.grid import Figures, Grid, GridColumn, plain
from tensorbroker.cli.stats.units import count, duration, percent, size


def of(stats: Figures) -> Group:
    parts = [_diagnosis(stats["diagnosis"])]
    if stats.get("elsewhere"):
        parts.append(Text(f"Findings in other namespaces: {stats['elsewhere']:,}.", "yellow"))
    parts.append(_broker(stats["broker"]))
    for name, namespace in sorted(stats["namespaces"].items()):
        parts += _namespace(name, namespace)
    if not stats["namespaces"]:
        parts.append(Text("No tables, queues, stores or weights yet."))
    parts += _page(stats, "clients", columns.CLIENTS, "connected clients")
    parts += _page(stats, "departed", columns.DEPARTED, "clients that left")
    spaced = [piece for part in parts for piece in (Text(), part)]
    return Group(*spaced[1:])


def _diagnosis(findings: list[Figures]) -> RenderableType:
    if not findings:
        return Text("Nothing is wrong.", "bold green")
    bullets = Table.grid(padding=(0, 1))
    bullets.add_column(style="bold yellow", no_wrap=True)
    bullets.add_column(style="yellow", overflow="fold")
    for finding in findings:
        where = "" if finding["namespace"] in (None, "default") else f"{plain(finding['namespace'])}: "
        bullets.add_row("!", Text.assemble((where, "bold"), plain(finding["message"])))
    return bullets


def _broker(broker: Figures) -> RenderableType:
    loop, journal = broker["loop"], broker["journal"]
    lines = {
        "broker": f"version {broker['version']}, pid {broker['pid']}, up {duration(broker['uptime'])}",
        "serves": f"{units.of(broker['clients'], broker['max_clients'])} clients, "
        f"{units.of(broker['resources'], broker['max_resources'])} resources",
        "memory": f"{units.of(broker['bytes'], broker['max_memory'], size)}, resident {size(broker['rss_bytes'])}, "
        f"shared {size(broker['shm']['bytes'])}",
        "traffic": f"{size(broker['bytes_in_rate'])}/s in, {size(broker['bytes_out_rate'])}/s out, "
        f"waiting writes {units.of(broker['waiting_bytes'], broker['max_waiting_bytes'], size)}",
        "load": f"CPU {percent(broker['cpu'])}, loop {percent(loop['busy'])} busy, "
        f"latency {duration(loop['latency'])} and at most {duration(loop['max_latency'])}",
    }
    if journal:
        lines["journal"] = f"{size(journal['bytes'])} in {journal['path']}, room for {size(journal['room_bytes'])}"
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, line in lines.items():
        table.add_row(label, Text(plain(line)))
    return table


def _namespace(name: str, namespace: Figures) -> Iterator[RenderableType]:
    yield Text.assemble(
        (f"namespace {plain(name)}", "bold cyan"),
        f"{' (finished)' if namespace['finished'] else ''}: {count(namespace['clients'])} connected, "
        f"{count(namespace['producers'])} writing, {count(namespace['consumers'])} reading{_memory(namespace)}",
    )
    for kind, chosen in columns.RESOURCES.items():
        if namespace[kind]:
            yield Grid(chosen, [{**figures, "name": title} for title, figures in sorted(namespace[kind].items())])
    if namespace["missing"]:
        yield Grid(columns.MISSING, namespace["missing"])


def _memory(namespace: Figures) -> str:
    """An older broker has no totals."""
    if "bytes" not in namespace:
        return ""
    return f", {size(namespace['bytes'])}" + (
        f" of its quota of {size(namespace['quota'])}" if namespace["quota"] else ""
    )


def _page(stats: Figures, key: str, chosen: list[GridColumn], what: str) -> Iterator[RenderableType]:
    rows, offset, total = stats[key], stats["paging"]["offset"], stats["paging"][key]
    end = offset + len(rows)
    if rows and len(rows) == total:
        yield Grid(chosen, rows)
    elif rows:
        onward = f"; --offset {end} for the next" if end < total else ""
        yield Group(Grid(chosen, rows), Text(f"{offset + 1:,} to {end:,} of {total:,} {what}{onward}", "dim"))
    elif total:
        yield Text(f"{what.capitalize()}: {total:,}, and none on this page", "dim")
