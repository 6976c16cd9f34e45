"""These programs write and check replay tables. Each item has its number in `n`, from which the rest of it follows."""

import numpy as np
import torch

from tests.release.programs.helpers import WAIT, assert_same, noise

COUNT = 160
"""Every table gets this many items, which is enough to reach both of two shards."""

ALPHA, BETA = 0.5, 0.7
SETTINGS = {
    "uniform": {"capacity": 1000, "min_size": COUNT},
    "evicting": {"capacity": 100},
    "prioritized": {"capacity": 1000, "alpha": ALPHA},
    "frames": {"capacity": 1000, "frames": {"obs": 2, "next_obs": 2}},
    "raw frames": {"capacity": 1000, "frames": {"obs": 2, "next_obs": 2}, "compress": False},
}

_WIDE = noise(1, (COUNT, 64))
_SCREENS = noise(2, (COUNT + 4, 24, 24), np.uint8)
_SCREENS[::2, 2:] = 0  # Half of the screens compress, and the others are stored raw.


def items(name, n):
    if "frames" in name:
        stacks = n[:, None] + np.arange(4)
        return {"n": n, "next_obs": _SCREENS[stacks + 1], "obs": _SCREENS[stacks]}
    if name == "prioritized":
        return {"n": n, "obs": _WIDE[n]}
    return {"n": n, "obs": {"half": torch.from_numpy(_WIDE[n, :3]).bfloat16(), "wide": _WIDE[n]}, "pair": (n > 9, -n)}


def priorities(n, updated):
    return np.where(updated & (n % 2 == 0), 9 - n % 5, 1 + n % 3).astype(np.float64)


def write(client, name):
    replay = client.replay(name, **SETTINGS[name])
    for n in np.arange(COUNT).reshape(2 if name == "uniform" else 5, -1):
        replay.insert(items(name, n), priorities(n, updated=False) if name == "prioritized" else None)
    replay.flush()


def update(client, ids):
    """The even items get new priorities. `ids` is what `check` returned."""
    replay, even = client.replay("prioritized"), np.arange(0, COUNT, 2)
    replay.update_priorities(np.array(ids)[even], priorities(even, updated=True))
    replay.flush()


def check(client, name, updated=False):
    """This function samples until it has checked every item, and returns their ids in the order of `n`."""
    replay = client.replay(name)
    assert {setting: replay.settings[setting] for setting in SETTINGS[name]} == SETTINGS[name], replay.settings
    kept = np.arange(COUNT)[-SETTINGS[name]["capacity"] :]
    assert len(replay) == len(kept), len(replay)
    masses = priorities(np.arange(COUNT), updated) ** ALPHA if name == "prioritized" else np.ones(COUNT)
    ids = {}

    def note(sample):
        n = sample.data["n"]
        assert_same(sample.data, items(name, n))
        chances = masses[n] / masses[kept].sum()
        np.testing.assert_allclose(np.asarray(sample.probabilities), chances, rtol=1e-5)
        np.testing.assert_allclose(np.asarray(sample.weights), (chances / chances.min()) ** -BETA, rtol=1e-5)
        for number, identity in zip(n.tolist(), sample.ids.tolist(), strict=True):
            assert ids.setdefault(number, identity) == identity, f"item {number} has two ids"

    note(replay.sample(8, beta=BETA, timeout=WAIT))
    with replay.batches(1024, beta=BETA, prefetch=1, timeout=WAIT) as batches:  # Each is over 256 KiB.
        for _ in range(100):
            note(next(batches))
            if len(ids) >= len(kept):
                break
    assert sorted(ids) == kept.tolist(), sorted(ids)
    assert len(set(ids.values())) == len(kept), "two items share an id"
    return [ids[number] for number in kept.tolist()]
