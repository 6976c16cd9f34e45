"""The columns of each table. A column that is empty in every row is left out."""

from collections.abc import Callable

from tensorbroker.cli.stats.grid import Figures, GridColumn
from tensorbroker.cli.stats.units import count, duration, number, of, percent, size


def _words(heading: str, key: str, rank: int = 0) -> GridColumn:
    return GridColumn(heading, lambda row: row[key] or "", rank, words=True)


def _figure(heading: str, key: str, unit: Callable[[float], str], rank: int = 0) -> GridColumn:
    return GridColumn(heading, lambda row: unit(row[key]), rank)


def _size(heading: str, key: str, rank: int = 0, limit: str = "") -> GridColumn:
    return GridColumn(heading, lambda row: of(row[key], row.get(limit), size), rank)


def _waits(resource: Figures) -> str:
    """The share of recent time during which each side had a request parked."""
    return " / ".join(percent(resource["blocked"][side]["share"]) for side in ("write", "read"))


def _priorities(table: Figures) -> str:
    spread = table["priorities"]
    return f"{number(spread['min'])} to {number(spread['max'])}" if spread else ""


def _dropped(queue: Figures) -> str:
    return ", ".join(f"{amount:,} {reason}" for reason, amount in queue["dropped"].items() if amount) or "0"


def _lag(figures: Figures) -> str:
    return f"{figures['lag']:,} ({duration(figures['lag_seconds'])})" if figures["lag"] else "0"


def _loaded(client: Figures) -> str:
    return ", ".join(
        f"{name} v{loaded['version'] or 0}" + (f" lag {loaded['lag']:,}" if loaded["lag"] else "")
        for name, loaded in client["weights"].items()
    )


_ITEMS = GridColumn("items", lambda row: of(row["size"], row["capacity"]))

RESOURCES = {
    "replay": [
        _words("table", "name"),
        _ITEMS,
        GridColumn("min_size", lambda row: count(row["min_size"]) if row["size"] < row["min_size"] else "", 3),
        GridColumn("ready in", lambda row: duration(row.get("ready_in")), 3),
        GridColumn("windows", lambda row: count(row["windows"]["count"]) if row.get("windows") else "", 3),
        _size("data", "stored_bytes", 6, limit="max_bytes"),
        _figure("inserts/s", "insert_rate", number, 1),
        _figure("samples/s", "sample_rate", number, 2),
        GridColumn("ratio", lambda row: of(row["replay_ratio"], row["samples_per_insert"], number), 4),
        GridColumn("wait in/out", _waits, 5),
        _figure("mean age", "mean_age", duration, 7),
        GridColumn("priorities", _priorities, 8),
    ],
    "queue": [
        _words("queue", "name"),
        _ITEMS,
        _size("data", "payload_bytes", 6, limit="max_bytes"),
        _figure("puts/s", "put_rate", number, 1),
        _figure("acks/s", "ack_rate", number, 2),
        GridColumn("wait in/out", _waits, 4),
        _figure("leased", "leased", count, 5),
        _figure("redelivered", "redeliveries", count, 7),
        GridColumn("dropped", _dropped, 3),
    ],
    "weights": [
        _words("weights", "name"),
        GridColumn("version", lambda row: f"v{row['version']}" if row["version"] else "none"),
        _size("size", "bytes", 5),
        _figure("publishes/s", "publish_rate", number, 2),
        _figure("age", "version_age", duration, 4),
        _figure("subscribers", "subscribers", count, 3),
        GridColumn("deltas saved", lambda row: size(row["saved_bytes"]) if row.get("saved_bytes") else "", 6),
        GridColumn("greatest lag", _lag, 1),
    ],
    "store": [
        _words("store", "name"),
        _figure("keys", "size", count),
        _size("data", "bytes", 3),
        _figure("writes/s", "write_rate", number, 1),
        _figure("reads/s", "read_rate", number, 2),
        _figure("waiting", "waiting", count, 4),
    ],
}

MISSING = [
    _words("not created", "name"),
    _words("kind", "kind", 2),
    _figure("waiting", "waiting", count),
    _figure("for", "stalled", duration, 1),
]

_WHERE = [
    _words("namespace", "namespace", 6),
    _words("host", "host", 5),
    GridColumn("pid", lambda row: str(row["pid"]), 9),
]

_KEY = GridColumn("key", lambda row: row.get("key") or "", 6, words=True)  # An older broker names no keys.

CLIENTS = [
    _words("client", "name"),
    *_WHERE,
    _KEY,
    GridColumn("via", lambda row: f"relay on {row['relay']}" if row["relay"] else row["transport"], 7, words=True),
    _figure("in/s", "items_in_rate", number),
    _figure("out/s", "items_out_rate", number),
    GridColumn("traffic", lambda row: f"{size(row['bytes_in_rate'] + row['bytes_out_rate'])}/s", 8),
    _figure("waiting", "waiting", count, 4),
    GridColumn("silent", lambda row: duration(round(row["silent_seconds"])), 1),
    GridColumn("weights", _loaded, 3, words=True),
]

DEPARTED = [
    _words("left", "name"),
    *_WHERE,
    _KEY,
    GridColumn("why", lambda row: f"crashed: {row['error']}" if row.get("error") else row["reason"], words=True),
    _figure("ago", "seconds_ago", duration, 1),
    _figure("stayed", "connected_seconds", duration, 4),
    _figure("items in", "items_in", count, 2),
    _figure("items out", "items_out", count, 3),
]
