"""What `namespaces`, `delete` and `backup` ask of a broker, or of every shard of one."""

import contextlib
from typing import Any

from tensorbroker.client import client as clients
from tensorbroker.client.client import Client
from tensorbroker.client.connection import Connection
from tensorbroker.protocol import KINDS

Figures = dict[str, Any]


def connect(command: str, **flags: Any) -> contextlib.closing[Client]:
    """A command that refuses its arguments has not crashed, so its client is closed in the ordinary way."""
    return contextlib.closing(clients.connect(**flags, name=f"tensorbroker {command}", shm=False))


def connections(client: Client) -> list[Connection]:
    """One for each shard, in order."""
    return [connector.connection for connector in (client._connector, *client._connector.others)]


def namespaces(client: Client, only: str | None = None) -> dict[str, Figures]:
    """Each namespace's figures over all shards, by name. Its `resources` has the bytes of each kind and name.

    An older broker does not tell `quota` and `idle`, which are then None. The clients leave out the one that asks.
    """
    shards: dict[str, list[Figures]] = {}
    for connection in connections(client):
        stats = connection.call({"op": "broker.stats", "namespace": only, "limit": 0}).result["stats"]
        for name, figures in stats["namespaces"].items():
            others = max(figures["clients"] - (name == connection.options.namespace), 0)
            shards.setdefault(name, []).append({**figures, "clients": others})
    return {name: _joined(shards[name]) for name in sorted(shards)}


def _joined(shards: list[Figures]) -> Figures:
    resources: dict[tuple[str, str], int] = {}
    for shard in shards:
        for kind in KINDS:
            for name, figures in shard[kind].items():
                resources[kind, name] = resources.get((kind, name), 0) + figures["bytes"]
    quotas = [shard.get("quota") for shard in shards]
    return {
        "bytes": sum(shard["bytes"] for shard in shards)
        if all("bytes" in s for s in shards)
        else sum(resources.values()),
        "quota": None if None in quotas else sum(filter(None, quotas)),
        "resources": resources,
        "clients": max(shard["clients"] for shard in shards),
        "idle": min((shard["idle"] for shard in shards if shard.get("idle") is not None), default=None),
        "finished": any(shard["finished"] for shard in shards),
    }
