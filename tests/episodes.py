"""A plain model of a table of steps, and ways to compare a real one with it."""

import numpy as np


class Model:
    """Steps are numbered as they come. Each episode is a list of their numbers."""

    def __init__(self, capacity, length, stride=1, pad=False, **_):
        self.capacity, self.length, self.stride, self.pad = capacity, length, stride, pad
        self.count, self.open, self.ended, self.broken = 0, {}, [], []

    def add(self, env, last=False):
        """Returns the step's number."""
        self.open.setdefault(env, []).append(self.count)
        self.count += 1
        if last:
            self.ended.append(self.open.pop(env))
        return self.count - 1

    def start_afresh(self, env):
        self.broken.append(self.open.pop(env, []))

    def windows(self):
        """Every window, as the numbers of its steps, with -1 after its episode's end."""
        found = set()
        for episodes, pads in (self.ended, self.pad), ([*self.open.values(), *self.broken], False):
            for episode in episodes:
                for start in range(0, len(episode), self.stride):
                    window = episode[start : start + self.length]
                    if window[0] >= self.count - self.capacity and (pads or len(window) == self.length):
                        found.add((*window, *[-1] * (self.length - len(window))))
        return found


def steps(numbers):
    """Steps that each say which they are: `n`, and an `obs` that is filled with `n + 1`, and so is never zero."""
    n = np.asarray(numbers, np.int64)
    return {"n": n, "obs": np.repeat((n + 1).astype(np.float32)[..., None], 3, axis=-1)}


def windows_in(sample):
    """The windows of a sample of such steps, as the model gives them."""
    n, obs, mask = sample.data["n"], sample.data["obs"], sample.mask
    assert (obs == ((n + 1) * mask)[..., None]).all(), "a step is torn, or padding is not zero"
    assert not n[~mask].any()
    assert ((sample.step_ids == -1) == ~mask).all()
    assert (sample.step_ids[:, 0] == sample.ids).all()
    return list(map(tuple, np.where(mask, n, -1).tolist()))


def all_windows(replay):
    """Every window of a small table whose windows are equally likely. Their probability says how many there are."""
    found = set(windows_in(sample := replay.sample(64, timeout=30)))
    count = round(1 / sample.probabilities[0])
    for _ in range(20):
        if len(found) < count:
            found.update(windows_in(replay.sample(8 * count)))
    assert len(found) == count
    return found


def sliding(start, stop, length):
    return {tuple(range(first, first + length)) for first in range(start, stop - length + 1)}
