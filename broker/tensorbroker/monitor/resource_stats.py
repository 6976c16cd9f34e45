"""The figures of one resource, or of one client."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorbroker.core.resource import Resource
from tensorbroker.core.weights import Weights
from tensorbroker.monitor.connection_log import Departure
from tensorbroker.protocol import Session

Figures = dict[str, Any]


class Lag(NamedTuple):
    version: int
    lag: int
    lag_seconds: float


def lag_of(session: Session, weights: Weights | None, name: str, now: float) -> Lag:
    version = session.loaded[name][1]
    if weights is None:
        return Lag(version, 0, 0.0)
    held = weights.place_of(session.loaded[name])
    if held >= weights.version:
        return Lag(version, 0, 0.0)
    superseded = weights.history.superseded(held) or weights.created
    return Lag(version, weights.version - held, now - max(superseded, session.loaded_at.get(name, session.joined)))


def resource(resource: Resource, subscribers: Sequence[Session], now: float) -> Figures:
    figures = resource.stats(now) | {
        "age": now - resource.created,
        "bytes": resource.account.bytes,
        "waiting": len(resource.wait_queues),
        "readers": len(resource.readers.clients),
        "writers": len(resource.writers.clients),
        "blocked": {"read": resource.readers.stats(now), "write": resource.writers.stats(now)},
    }
    if isinstance(resource, Weights):
        figures |= _following(resource, subscribers, now)
    elif resource.kind == "replay":
        figures["idle_consumers"] = _idle_learners(resource) if resource.readers.waiting else 0
    return figures


def _following(weights: Weights, subscribers: Sequence[Session], now: float) -> Figures:
    lags = [lag_of(session, weights, weights.name, now) for session in subscribers if weights.name in session.loaded]
    published = weights.publishes.last
    return {
        "version_age": None if published is None else now - published,
        "publish_interval": weights.history.interval,
        "subscribers": len(lags),
        "lag": max((lag.lag for lag in lags), default=0),
        "lag_seconds": max((lag.lag_seconds for lag in lags), default=0.0),
    }


def _idle_learners(table: Resource) -> int:
    """Counts the clients with no batch in hand. One that prefetches has some until all its `ahead` requests wait."""
    samples = [request for request in table.wait_queues.everyone() if request.verb == "sample"]
    parked = Counter(request.session for request in samples)
    aheads = ((request.session, request.args.get("ahead")) for request in samples)
    return len({session for session, ahead in aheads if type(ahead) is not int or parked[session] >= ahead})


def client(session: Session, lags: dict[str, Lag], now: float) -> Figures:
    figures: Figures = {
        "name": session.name,
        "namespace": session.namespace,
        "host": session.host,
        "pid": session.pid,
        "key": session.key_name,
        "transport": "shm" if session.local else "tcp",
        "relay": session.relay,
        "connected_seconds": now - session.joined,
        "silent_seconds": now - session.heard,
        "waiting": len(session.open),
        "weights": {name: lag._asdict() for name, lag in lags.items()},
    }
    for key in "items_in", "items_out", "bytes_in", "bytes_out":
        meter = getattr(session, key)
        figures[key], figures[f"{key}_rate"] = meter.total, meter.rate(now)
    return figures


def departure(departure: Departure, now: float) -> Figures:
    figures = departure._asdict()
    del figures["worked"]
    figures["key"] = figures.pop("key_name")
    figures["seconds_ago"] = now - figures.pop("at")
    return figures
