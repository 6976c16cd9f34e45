"""The last hour of the charts' figures and of the findings, kept from snapshots of the stats.

Its size does not follow the broker's: the figures take 11 MB at most, and the findings 500 entries of cut text.
Times are the wall clock's, so that they can be found in logs. The loop never runs this code.
"""

import heapq
import math
import threading
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorbroker.monitor.metrics import with_rests
from tensorbroker.monitor.resource_stats import Figures
from tensorbroker.wire import Array

STEP = 5.0  # The history has one moment for each period of so many seconds.
_SPAN = 3600.0
_NAMESPACES = 400  # A moment has the figures of so many namespaces, first those that have clients.
_ENDED = 500
_TEXT = 1024  # A finding's message and names are cut to so many characters.

_SUMS = "in_rate", "out_rate", "in_tables", "in_queues"
_PEAKS = "writers_blocked", "readers_blocked", "lag"
_PROCESS = "cpu", "busy", "latency", "max_latency", "bytes", "rss_bytes", "bytes_in_rate", "bytes_out_rate"
_UNKNOWN = (math.nan,) * len(_SUMS + _PEAKS)


class _Moment(NamedTuple):
    time: float
    process: Array
    whole: Array  # These are the totals of all namespaces, kept or not.
    hashes: Array  # These stand for the names of the kept namespaces, which may be long.
    totals: Array  # It has a row for each hash.

    def row(self, namespace: str | None) -> list[float | None]:
        totals = [self.whole] if namespace is None else self.totals[self.hashes == hash(namespace)]
        values = [*(totals[0] if len(totals) else _UNKNOWN), *self.process]
        return [self.time, *(None if math.isnan(value) else float(f"{value:.4g}") for value in values)]


class History:
    """Moments, and findings with their beginnings and ends. HTTP's threads share it, under its lock."""

    def __init__(self, now: float) -> None:
        self._started = now
        self._lock = threading.Lock()
        self._uptime = -math.inf  # The latest snapshot was of this instant of the broker's life.
        self._moments: deque[_Moment] = deque(maxlen=int(_SPAN / STEP) + 1)
        self._open: dict[tuple[object, ...], Figures] = {}
        self._ended: deque[Figures] = deque(maxlen=_ENDED)

    def record(self, stats: Figures, now: float) -> None:
        """Takes a snapshot of the whole broker. A later one of the same period takes its place."""
        moment = _moment_of(stats, now)
        with self._lock:
            if stats["broker"]["uptime"] <= self._uptime:  # Another thread has recorded this one, or a newer one.
                return
            self._uptime = stats["broker"]["uptime"]
            while self._moments and self._moments[-1].time // STEP >= now // STEP:  # The clock may also be set back.
                self._moments.pop()
            self._moments.append(moment)
            self._follow(stats["diagnosis"], now)

    def read(self, namespace: str | None, since: float, now: float) -> Figures:
        """The moments after `since`, and the findings that had not ended by then, the earliest first."""
        since = max(since, now - _SPAN)
        with self._lock:
            moments = [moment for moment in self._moments if moment.time > since]
            findings = [*(found for found in self._ended if found["ended"] > since), *self._open.values()]
        relevant = [found for found in findings if namespace is None or found["namespace"] in (None, namespace)]
        return {
            "started": self._started,
            "now": now,
            "columns": ["time", *_SUMS, *_PEAKS, *_PROCESS],
            "moments": [moment.row(namespace) for moment in with_rests(moments)],
            "findings": sorted(relevant, key=lambda found: found["began"]),
        }

    def _follow(self, diagnosis: list[Figures], now: float) -> None:
        """A finding goes on while its code and its subject do. Its message is the latest, since the figures change."""
        before, self._open = self._open, {}
        seen: Counter[tuple[str | None, ...]] = Counter()
        for finding in diagnosis:
            cut = {key: finding[key] and finding[key][:_TEXT] for key in ("code", "namespace", "kind", "name")}
            seen[subject := tuple(cut.values())] += 1  # One subject may have several findings of a code.
            key = *subject, seen[subject]
            began = before.pop(key)["began"] if key in before else now
            self._open[key] = cut | {"message": finding["message"][:_TEXT], "began": began, "ended": None}
        self._ended.extend(finding | {"ended": now} for finding in before.values())


def _moment_of(stats: Figures, now: float) -> _Moment:
    broker, namespaces = stats["broker"] | stats["broker"]["loop"], stats["namespaces"]
    process = np.array([broker.get(name, math.nan) for name in _PROCESS], np.float32)
    totals = {name: _totals_of(held) for name, held in with_rests(namespaces.items())}
    whole = _UNKNOWN if "upstream" in broker else _combine(list(totals.values()))
    kept = heapq.nlargest(_NAMESPACES, totals, key=lambda name: namespaces[name]["clients"] > 0)
    hashes = np.array([hash(name) for name in kept], np.int64)
    rows = np.array([totals[name] for name in kept], np.float32).reshape(-1, len(_UNKNOWN))
    return _Moment(now, process, np.array(whole, np.float32), hashes, rows)


def _totals_of(namespace: Mapping[str, Any]) -> tuple[float, ...]:
    tables, queues, weights = (namespace[kind].values() for kind in ("replay", "queue", "weights"))
    return _combine(
        [
            *((each["insert_rate"], each["sample_rate"], each["size"], 0, *_shares(each), 0) for each in tables),
            *((each["put_rate"], each["ack_rate"], 0, each["size"], *_shares(each), 0) for each in queues),
            *((0, 0, 0, 0, 0, 0, each["lag"]) for each in weights),
        ]
    )


def _shares(resource: Figures) -> tuple[float, float]:
    return resource["blocked"]["write"]["share"], resource["blocked"]["read"]["share"]


def _combine(rows: list[tuple[float, ...]]) -> tuple[float, ...]:
    """Each row has the `_SUMS`, and then the `_PEAKS`."""
    columns = list(zip(*rows, strict=True)) or [(0,)] * len(_UNKNOWN)
    return (*map(sum, columns[: len(_SUMS)]), *map(max, columns[len(_SUMS) :]))
