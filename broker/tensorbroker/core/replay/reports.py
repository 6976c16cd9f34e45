"""What a table says of itself, in the stats and to those who wait for it. It must have caught up."""

import math
from typing import Any

import numpy as np

from tensorbroker.core.replay.selectors import Selector
from tensorbroker.core.replay.storage import Storage
from tensorbroker.protocol import Settings
from tensorbroker.wire import Array

_PERCENTILES = 0, 1, 10, 50, 90, 99, 100
_DESCRIBED, _SURVEYED = 100_000, 512  # So many items' priorities stand for all in `percentiles`, and in `spread`.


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


def windows(settings: Settings, storage: Storage | None, selector: Selector) -> dict[str, Any] | None:
    if "length" not in settings:
        return None
    figures = {name: settings[name] for name in ("length", "stride", "pad")}
    if storage is None or (episodes := storage.episodes) is None:
        return figures | dict.fromkeys(("count", "open_episodes", "ended_episodes", "longest_episode"), 0)
    return figures | {
        "count": selector.choices(storage.first, storage.end),
        "open_episodes": episodes.count_open(storage.first),
        "ended_episodes": episodes.ended,
        "longest_episode": episodes.longest,
    }


def _priorities(selector: Selector, numbers: Array) -> Array | None:
    numbers = numbers[selector.is_drawable(numbers)]
    return selector.priorities_of(numbers) if len(numbers) else None
