"""The stats in Prometheus's text format. docs/stats.md lists the metrics."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from tensorbroker.monitor.diagnosis import CODES
from tensorbroker.protocol import KINDS

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Labels = dict[str, str]
T = TypeVar("T")

_SPELL = 0.002


class Metric(NamedTuple):
    """`path` leads to the figure from each thing in `scope`. A step in braces takes every key, as that label."""

    name: str
    scope: str
    path: str
    help: str


def _each(scope: str, *rows: tuple[str, str, str]) -> list[Metric]:
    prefix = f"{scope}_" if scope in KINDS else ""
    return [Metric(f"tensorbroker_{prefix}{name}", scope, path, text) for name, path, text in rows]


_METRICS = [
    *_each(
        "broker",
        ("info", "info.{version}", "The broker's version."),
        ("healthy", "healthy", "1 while /healthz succeeds."),
        ("diagnosis", "diagnosis.{code}", "Findings of the diagnosis."),
        ("uptime_seconds", "uptime", "Time since the broker started."),
        ("cpu_seconds_total", "cpu_seconds", "CPU time of the broker's process."),
        ("resident_bytes", "rss_bytes", "Resident memory of the broker's process."),
        ("loop_busy_seconds_total", "loop.busy_seconds", "Time that the loop has worked."),
        ("loop_turns_total", "loop.turns", "Turns of the loop."),
        ("loop_max_latency_seconds", "loop.max_latency", "The longest turn of the last five to ten seconds."),
        ("memory_bytes", "bytes", "What counts against the memory limit."),
        ("memory_limit_bytes", "max_memory", "The memory limit."),
        ("waiting_bytes", "waiting_bytes", "The data of writes that are waiting."),
        ("waiting_limit_bytes", "max_waiting_bytes", "The most data that is kept of writes that are waiting."),
        ("shm_segments", "shm.segments", "Shared segments."),
        ("shm_bytes", "shm.bytes", "The size of all shared segments."),
        ("clients", "clients", "Connected clients."),
        ("clients_limit", "max_clients", "The most clients that may connect."),
        ("resources", "resources", "Tables, queues, stores and weights."),
        ("resources_limit", "max_resources", "The most tables, queues, stores and weights."),
        ("connections_total", "connections", "Connections made."),
        ("departures_total", "departures.{reason}", "Connections ended."),
        ("received_bytes_total", "bytes_in", "Bytes received on the ROUTER socket."),
        ("sent_bytes_total", "bytes_out", "Bytes sent on the ROUTER socket."),
        ("journal_bytes", "journal.bytes", "The journal's size on disk."),
        ("journal_pending_bytes", "journal.pending_bytes", "What the journal has yet to write."),
        ("journal_room_bytes", "journal.room_bytes", "Room left on the journal's disk."),
        ("journal_failing", "journal_failing", "1 while the journal cannot write."),
    ),
    *_each(
        "namespace",
        ("namespace_finished", "finished", "1 once the namespace's run is over."),
        ("namespace_bytes", "bytes", "What the namespace counts against the memory limit."),
        ("namespace_quota_bytes", "quota", "The namespace's quota."),
        ("namespace_clients", "clients", "Clients connected to the namespace."),
    ),
    *_each(
        "resource",
        ("resource_bytes", "bytes", "The resource's share of the memory limit."),
        ("waiting_requests", "blocked.{side}.waiting", "Requests that are parked."),
        ("blocked_seconds_total", "blocked.{side}.seconds", "Time during which any request was parked."),
        ("stalled_seconds", "blocked.{side}.stalled", "How long requests have now waited with none served."),
    ),
    *_each(
        "replay",
        ("items", "size", "Items held."),
        ("capacity_items", "capacity", "The most items."),
        ("min_size_items", "min_size", "Items needed before the first sample."),
        ("limit_bytes", "max_bytes", "The table's max_bytes."),
        ("stored_bytes", "stored_bytes", "The size of the items as they are stored."),
        ("raw_bytes", "raw_bytes", "The size of the items as they were inserted."),
        ("inserts_total", "inserts", "Items inserted."),
        ("samples_total", "samples", "Items sampled."),
        ("updates_total", "updates", "Items whose priority or fields were updated."),
        ("skipped_updates_total", "skipped_updates", "Updates of items that were gone."),
        ("evictions_total", "evictions", "Items evicted."),
        ("ratio", "replay_ratio", "Samples for each insert, so far."),
        ("samples_per_insert", "samples_per_insert", "The ratio that the limiter holds."),
        ("balance_samples", "balance", "Samples that the limiter owes the learners."),
        ("slack_samples", "slack", "How far the balance may stray from 0."),
        ("oldest_age_seconds", "oldest_age", "The age of the oldest item."),
        ("mean_age_seconds", "mean_age", "The mean age of the items."),
        ("priority", "priorities.{stat}", "The spread of the priorities."),
        ("windows", "windows.count", "Windows that can be drawn."),
        ("open_episodes", "windows.open_episodes", "Episodes that have begun and not ended."),
    ),
    *_each(
        "queue",
        ("items", "size", "Items that are not acknowledged yet."),
        ("capacity_items", "capacity", "The most items."),
        ("payload_bytes", "payload_bytes", "What counts against max_bytes."),
        ("limit_bytes", "max_bytes", "The queue's max_bytes."),
        ("leased_items", "leased", "Items that consumers hold."),
        ("puts_total", "puts", "Items put."),
        ("acks_total", "acks", "Items acknowledged."),
        ("redeliveries_total", "redeliveries", "Deliveries after an item's first."),
        ("dropped_total", "dropped.{reason}", "Items dropped."),
    ),
    *_each(
        "store",
        ("keys", "size", "Keys held."),
        ("reads_total", "reads", "Keys read."),
        ("writes_total", "writes", "Keys written or removed."),
    ),
    *_each(
        "weights",
        ("version", "version", "The newest version."),
        ("age_seconds", "version_age", "Time since the newest version was published."),
        ("subscribers", "subscribers", "Connected clients that subscribe."),
        ("lag_versions", "lag", "The most versions that a subscriber is behind."),
        ("lag_seconds", "lag_seconds", "The longest that a subscriber has been behind."),
        ("publishes_total", "publishes", "Versions published."),
        ("pushes_total", "pushes", "Versions sent over PUB."),
        ("fetches_total", "fetches", "Versions sent over ROUTER."),
        ("deltas_total", "deltas", "Versions that came as deltas."),
        ("saved_bytes_total", "saved_bytes", "Bytes that deltas have spared the broker's links."),
    ),
]

NAMES = frozenset(metric.name for metric in _METRICS)


def render(stats: Mapping[str, Any], *, healthy: bool) -> bytes:
    """Figures that the stats lack are left out."""
    import prometheus_client  # A broker starts sooner without this import, and may never be scraped.

    return prometheus_client.generate_latest(cast(Any, _Families(_scopes(stats, healthy))))


class _Families(NamedTuple):
    scopes: dict[str, list[tuple[Labels, Any]]]

    def collect(self) -> Iterator[object]:
        from prometheus_client.core import Metric as Family, Sample

        for name, scope, path, text in with_rests(_METRICS):
            if not self.scopes[scope]:
                continue
            family = Family(name.removesuffix("_total"), text, "counter" if name.endswith("_total") else "gauge")
            found = _follow(self.scopes[scope], path.split("."))
            family.samples = cast(Any, with_rests(Sample(name, labels, value) for labels, value in found))
            yield family


def _scopes(stats: Mapping[str, Any], healthy: bool) -> dict[str, list[tuple[Labels, Any]]]:
    broker, namespaces = stats["broker"], stats.get("namespaces", {})
    derived = {
        "info": {broker["version"]: 1} if "version" in broker else None,
        "healthy": healthy,
        "diagnosis": dict.fromkeys(CODES, 0) | Counter(finding["code"] for finding in stats.get("diagnosis", ())),
        "journal_failing": bool(broker["journal"]["error"]) if broker.get("journal") else None,
    }
    scopes: dict[str, list[tuple[Labels, Any]]] = {"broker": [({}, broker | derived)], "resource": []}
    scopes["namespace"] = [({"namespace": namespace}, held) for namespace, held in namespaces.items()]
    for kind in KINDS:
        scopes[kind] = [
            ({"namespace": namespace, "name": name}, figures)
            for namespace, held in namespaces.items()
            for name, figures in held.get(kind, {}).items()
        ]
        scopes["resource"] += [(labels | {"kind": kind}, figures) for labels, figures in scopes[kind]]
    return scopes


def _follow(things: Iterable[tuple[Labels, Any]], path: list[str]) -> Iterator[tuple[Labels, Any]]:
    present = ((labels, thing) for labels, thing in things if thing is not None)
    if not path:
        return present
    if path[0].startswith("{"):
        label = path[0].strip("{}")
        inner = ((labels | {label: key}, value) for labels, thing in present for key, value in thing.items())
    else:
        inner = ((labels, thing.get(path[0])) for labels, thing in present)
    return _follow(inner, path[1:])


def with_rests(items: Iterable[T]) -> Iterator[T]:
    """Rests as long as it works, so that an HTTP thread, which holds the GIL for 5 ms, does not starve the loop."""
    rested = time.perf_counter()
    for item in items:
        yield item
        if time.perf_counter() - rested > _SPELL:
            time.sleep(_SPELL)
            rested = time.perf_counter()
