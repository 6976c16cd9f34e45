"""What a table says of itself, in the stats and to those who wait for it. It must have caught up."""

import math
from typing import Any

import numpy as np

from tensorbroker.core.replay.contents import Contents
from tensorbroker.core.replay.selectors import Selector
from tensorbroker.core.replay.storage import Storage
from tensorbroker.core.resource import ago
from tensorbroker.protocol.steps import why_no_window
from tensorbroker.wire import Array

_PERCENTILES = 0, 1, 10, 50, 90, 99, 100
_YOUNG = 15.0  # For up to so many seconds, the meter's rate includes a table's first inserts.
_SELDOM, _BURST = 5.0, 0.5  # Inserts are seldom if so many seconds apart, and one burst if within so many.
_DESCRIBED, _SURVEYED = 100_000, 512  # So many items' priorities stand for all in `percentiles`, and in `spread`.


def explain(table: Contents, now: float) -> str:
    limiter, last_insert = table.limiter, ago(table.inserts.last, now, "insert")
    if table.inserted < limiter.min_size:
        return f"{table} holds {table.size:,} of min_size {limiter.min_size:,}; {last_insert}"
    if not table.choices and (figures := windows(table)):
        why = why_no_window(figures, table.inserted > table.size)
        return f"{table} has no window among its steps: {why}"
    balance = limiter.balance(table.inserted, table.sampled)
    side, last = ("behind", ago(table.samples.last, now, "sample")) if balance > 0 else ("ahead of", last_insert)
    return (
        f"the rate limiter holds {table}: its learners are {abs(balance):,.0f} samples {side} "
        f"samples_per_insert {limiter.samples_per_insert:g}, with slack {limiter.slack:,.0f}; {last}"
    )


def stats(table: Contents, now: float) -> dict[str, Any]:
    storage = table.storage
    raw, stored = (0, 0) if storage is None else (storage.raw_bytes, storage.stored_bytes)
    limiter, first = table.limiter, table.inserted - table.size
    oldest_age, mean_age = table.timeline.ages(first, table.inserted, now)
    return {
        "size": table.size,
        "capacity": table.share["capacity"] if storage is None else storage.slots,
        "max_bytes": table.share["max_bytes"],
        "shard": table.settings["shard"] and list(table.settings["shard"]),
        "fields": {} if storage is None else storage.schema.describe(),
        "raw_bytes": raw,
        "stored_bytes": stored,
        "compression_ratio": raw / stored if stored else 1.0,
        "inserts": table.inserted,
        "insert_rate": table.inserts.rate(now),
        "samples": table.sampled,
        "sample_rate": table.samples.rate(now),
        "updates": table.updates.total,
        "skipped_updates": table.skipped_updates,
        "evictions": first,
        "oldest_age": oldest_age,
        "mean_age": mean_age,
        "replay_ratio": table.sampled / table.inserted if table.inserted else 0.0,
        "min_size": limiter.min_size,
        "ready_in": _ready_in(table, oldest_age or 0, mean_age or 0, now),
        "samples_per_insert": limiter.samples_per_insert,
        "slack": limiter.slack,
        "balance": None if limiter.slack is None else limiter.balance(table.inserted, table.sampled),
        "priorities": spread(storage, table.selector) if storage else None,
        "windows": windows(table),
    }


def _ready_in(table: Contents, filling: float, mean_age: float, now: float) -> float | None:
    """The seconds until `min_size` at the recent rate, for a table whose first item came `filling` seconds ago."""
    lacking, last = table.limiter.min_size - table.inserted, table.inserts.last
    if lacking <= 0 or last is None or (span := filling - (now - last)) < _BURST:  # One burst has no rate.
        return None
    pause = table.writers.pauses.longest
    # The meter looks back only a few seconds, which misleads for a young table, and for actors that insert seldom.
    if filling < _YOUNG or (pause > _SELDOM and table.writers.quiet(now) < 2 * pause):
        # Items that come steadily do so halfway through the span, on average. A load at its start adds nothing to this.
        steady = table.size * (filling - mean_age) / (span / 2)
        rate = min(steady, table.inserts.total) / filling
    else:
        rate = table.inserts.rate(now)
    return lacking / rate if rate > 0 else None


def percentiles(storage: Storage, selector: Selector) -> dict[str, float] | None:
    bounds, is_large = (storage.first, storage.end), len(storage) > _DESCRIBED
    numbers = np.random.default_rng().integers(*bounds, _DESCRIBED) if is_large else np.arange(*bounds)
    if (priorities := _priorities(selector, numbers)) is None:
        return None
    found = np.percentile(priorities, _PERCENTILES).tolist()
    return {f"p{rank}": value for rank, value in zip(_PERCENTILES, found, strict=True)}


def spread(storage: Storage, selector: Selector) -> dict[str, float] | None:
    """The least, the median and the highest priority, among evenly spaced items."""
    surveyed = _SURVEYED * min(len(storage) // max(selector.choices(storage.first, storage.end), 1), 64)
    stride = math.ceil(len(storage) / max(surveyed, 1)) | 1  # An even stride would keep in step with the batches.
    if (priorities := _priorities(selector, np.arange(storage.first, storage.end, stride))) is None:
        return None
    least, median, most = np.sort(priorities)[[0, len(priorities) // 2, -1]].tolist()
    return {"min": least, "median": median, "max": most}


def windows(table: Contents) -> dict[str, Any] | None:
    if not table.length:
        return None
    storage, figures = table.storage, {name: table.settings[name] for name in ("length", "stride", "pad")}
    if storage is None or (episodes := storage.episodes) is None:
        return figures | dict.fromkeys(("count", "open_episodes", "ended_episodes", "longest_episode"), 0)
    return figures | {
        "count": table.choices,
        "open_episodes": episodes.count_open(storage.first),
        "ended_episodes": episodes.ended,
        "longest_episode": episodes.longest,
    }


def _priorities(selector: Selector, numbers: Array) -> Array | None:
    numbers = numbers[selector.is_drawable(numbers)]
    return selector.priorities_of(numbers) if len(numbers) else None
