"""What is written. Every item says whose it is, and its bytes follow from that, so any reader can tell a torn one."""

import numpy as np

TABLES = {
    "plain": {"capacity": 2048, "alpha": 0.6},
    "frames": {"capacity": 2048, "frames": {"obs": 2}},
}
QUEUE = {"capacity": 64, "max_deliveries": 1_000_000}
WEIGHTS = {"large": 100_000, "small": 4_000}  # numbers in a layer; the first goes through shared memory
RARE = "rare"
"""Only the conductor publishes these weights, so no later version makes up for one that a subscriber missed."""

ROWS_PER_AUDIT = 250
"""What one writer may add to a table of one shard between audits, so that the checker sees each row before it goes."""

_PATTERNS = np.stack([np.arange(32).reshape(4, 8) // 8 + 1, np.random.default_rng(0).integers(1 << 62, size=(4, 8))])
"""Frames alternate between one that compresses, and one that does not and uses every bit."""

FRAME_BYTES = _PATTERNS[0].nbytes


def tag(writer, number):
    """Names one row, queue item or version of weights, among those of its resource."""
    return writer << 32 | number


def writer_of(tag):
    return tag >> 32


def number_of(tag):
    return tag & 0xFFFFFFFF


def describe(tag):
    return f"write {number_of(tag)} of writer {writer_of(tag)}"


def counter(writer, era):
    """The key to which a writer adds. It is new in each era, so that its sum is never in doubt for long."""
    return f"{writer}/{era}"


def rows(table, tags):
    tags = np.asarray(tags, np.int64)
    if table == "plain":
        return {"tag": tags, "obs": tags[:, None] * np.arange(1, 33)}
    frames = tags[:, None] + np.arange(2)  # a stack of two, of which the next row shares one
    return {"tag": tags, "obs": frames[:, :, None, None] * _PATTERNS[frames % 2]}


def torn_rows(table, batch):
    """The tags of those rows that are not what their tags say."""
    wrong = batch["obs"] != rows(table, batch["tag"])["obs"]
    return batch["tag"][wrong.reshape(len(wrong), -1).any(axis=1)].tolist()


def parcel(tag):
    """A queue item: mostly small, mid-sized in streaks, some large enough for a segment, and a few of many chunks."""
    number = number_of(tag)
    usual = 15_000 if number // 16 % 4 == 1 else 100
    return {"tag": tag, "data": np.arange(600_000 if number % 97 == 5 else 50_000 if number % 11 == 2 else usual) + tag}


def is_whole_parcel(item):
    return np.array_equal(item["data"], parcel(item["tag"])["data"])


def model(name, tag):
    return {"tag": np.array([tag]), "layers": [np.arange(WEIGHTS.get(name, 10)) + tag, np.full(16, -tag)]}


def is_whole_model(name, tree):
    return all(map(np.array_equal, tree["layers"], model(name, int(tree["tag"][0]))["layers"]))
