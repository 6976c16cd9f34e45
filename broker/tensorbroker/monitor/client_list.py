"""Searches and sorts the clients before they are cut into pages. They may be many, so it reads little of each."""

from collections.abc import Callable
from typing import Any, TypeVar

from tensorbroker.monitor.connection_log import Departure
from tensorbroker.monitor.query import Query
from tensorbroker.protocol import Session

_Client = TypeVar("_Client", Session, Departure)
_Keys = dict[str, Callable[[Any, float], Any]]


def _naturally(name: str) -> str:
    """Puts actor-2 before actor-10."""
    stem = name.rstrip("0123456789")
    return stem.casefold() + name[len(stem) :].zfill(20)


_EITHER: _Keys = {
    "name": lambda client, _: _naturally(client.name),
    "namespace": lambda client, _: _naturally(client.namespace),
    "host": lambda client, _: _naturally(client.host),
    "pid": lambda client, _: client.pid,
    "key": lambda client, _: _naturally(client.key_name or ""),
}
_KEYS: dict[type, _Keys] = {
    Session: {
        **_EITHER,
        "transport": lambda session, _: (session.relay or "", not session.local),
        "items_in_rate": lambda session, now: session.items_in.rate(now),
        "items_out_rate": lambda session, now: session.items_out.rate(now),
        "traffic": lambda session, now: session.bytes_in.rate(now) + session.bytes_out.rate(now),
        "waiting": lambda session, _: len(session.open),
        "weights": lambda session, _: min((stamp[1] for stamp in session.loaded.values()), default=1 << 64),
        "silent_seconds": lambda session, _: -session.heard,
        "items_in": lambda session, _: session.items_in.total,
        "items_out": lambda session, _: session.items_out.total,
        "connected_seconds": lambda session, _: -session.joined,
    },
    Departure: {
        **_EITHER,
        "reason": lambda gone, _: gone.reason,
        "items_in": lambda gone, _: gone.items_in,
        "items_out": lambda gone, _: gone.items_out,
        "connected_seconds": lambda gone, _: gone.connected_seconds,
        "seconds_ago": lambda gone, _: -gone.at,
    },
}


def arrange(clients: list[_Client], query: Query, now: float) -> list[_Client]:
    """Those in whose names the search is found, in the order asked for. A list that lacks that figure keeps its own."""
    if wanted := query.search.strip().casefold():
        clients = [client for client in clients if wanted in _names(client).casefold()]
    if clients and (key := _KEYS[type(clients[0])].get(query.sort.removeprefix("-"))):
        return sorted(clients, key=lambda client: key(client, now), reverse=query.sort.startswith("-"))
    return clients


def _names(client: Session | Departure) -> str:
    reason = f"{client.reason} {client.error or ''}" if isinstance(client, Departure) else ""
    return f"{client.name}\0{client.namespace}\0{client.host}\0{client.pid}\0{client.key_name or ''}\0{reason}"
