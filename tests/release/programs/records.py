"""These programs send named tuples on every path. A release reads them as plain tuples."""

import collections

import numpy as np

from tests.release.programs.helpers import WAIT

Step = collections.namedtuple("Step", "obs reward")


def step():
    return Step(np.ones((2, 3)), np.arange(2.0))


def write(client):
    queue = client.queue("q", capacity=8)
    for _ in range(4):
        queue.put(step(), **({"wait": False} if hasattr(queue, "flush") else {}))
    len(queue)
    client.store()["k"] = step()
    client.weights("w").publish({"step": step(), "other": 1})
    replay = client.replay("t", capacity=1, like=Step(np.ones(3), 0.0))
    replay.insert(step())
    replay.flush()


def read(client):
    """The fields of each tuple that comes back."""
    with client.queue("q").batches(2, timeout=WAIT) as batches:
        found = [next(batches)]
    found += client.queue("q").pop(timeout=WAIT), client.store()["k"], client.replay("t").sample(1, timeout=WAIT).data
    found += [client.weights("w").subscribe(only=only).latest(timeout=WAIT).data["step"] for only in (None, ["step"])]
    found.append(target := Step(np.zeros((2, 3)), np.zeros(2)))
    client.weights("w").subscribe(only=["step"]).load_into(target, wait=True, timeout=WAIT)
    assert all(isinstance(each, tuple) and (each[0] == 1).all() and each[1].max() == 1 for each in found)
    return [getattr(each, "_fields", None) for each in found]
