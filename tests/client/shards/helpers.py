"""Helpers for the tests of shards."""

import numpy as np

from tensorbroker.protocol.settings import SHARD_SHIFT
from tests.helpers import stats_of


def figures(replay, key):
    """One figure of each shard's stats."""
    return [stats_of(replay, shard).get(key) for shard in range(1 + len(replay._connector.others))]


def homes(ids):
    return np.asarray(ids) >> SHARD_SHIFT


def collector(replay):
    """The ids of a small table's items and their `n`, in the order of `n`. All must have a fair chance."""
    size, seen = len(replay), {}
    while len(seen) < size:
        sample = replay.sample(8 * size)
        assert (sample.data["obs"] == sample.data["n"][:, None]).all(), "an item is torn"
        seen.update(zip(sample.ids.tolist(), sample.data["n"].tolist(), strict=True))
    return np.array(sorted(seen.items(), key=lambda entry: entry[1])).T
