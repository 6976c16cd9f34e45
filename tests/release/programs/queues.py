"""These programs fill and drain a queue. Each item has its number in `n`, from which the rest of it follows."""

import contextlib

import numpy as np
import torch

import tensorbroker as tb
from tests.release.programs.helpers import WAIT, assert_same, noise

SETTINGS = {"capacity": 16, "max_deliveries": 7}


def item(n):
    """Items from 100 on are large enough for shared memory."""
    obs = noise(n, 70_000 if n >= 100 else 4)
    return {"n": n, "obs": obs, "half": torch.from_numpy(obs[:2]).bfloat16(), "label": f"item {n}"}


def put(client, numbers):
    queue = client.queue("rollouts", **SETTINGS)
    for n in numbers:
        queue.put(item(n), timeout=WAIT)


def reserve(client, n):
    made = item(n)
    with client.queue("rollouts", **SETTINGS).reserve(like=made, timeout=WAIT) as out:
        out["obs"][...], out["half"][...] = made["obs"], made["half"]


def pop(client, numbers):
    queue = client.queue("rollouts", **SETTINGS)
    for n in numbers:
        assert_same(queue.pop(timeout=WAIT), item(n))


def take_batch(client, numbers):
    expected = [item(n) for n in numbers]
    stacked = {
        "n": np.array(numbers),
        "obs": np.stack([each["obs"] for each in expected]),
        "half": torch.stack([each["half"] for each in expected]),
        "label": [each["label"] for each in expected],
    }
    with client.queue("rollouts").batches(len(numbers), timeout=WAIT) as batches:
        assert_same(next(batches), stacked)


def hold(client, n, acknowledge):
    """This generator leases an item. When it is resumed, it acknowledges the item or returns it."""
    with contextlib.suppress(InterruptedError), client.queue("rollouts").get(timeout=WAIT) as data:
        assert_same(data, item(n))
        yield
        if not acknowledge:
            raise InterruptedError


def is_empty_for_consumers(client):
    try:
        client.queue("rollouts").pop(timeout=0)
    except tb.Timeout:
        return True
    return False


def length(client):
    return len(client.queue("rollouts"))
