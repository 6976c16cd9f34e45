"""Random puts, leases, failures and publishes, against a plain model of a queue."""

import collections
import contextlib
import dataclasses
import random

import pytest

import tensorbroker as tb
from tests.helpers import stats_of
from tests.shm.helpers import LARGE, block, mark_of

CAPACITY, MAX_BYTES, MAX_LAG, MAX_DELIVERIES = 5, 3 * LARGE, 2, 2


@dataclasses.dataclass
class Item:
    mark: int
    size: int
    version: int
    deliveries: int = 0


class Model:
    def __init__(self, on_full):
        self.on_full, self.version = on_full, 0
        self.ready, self.leased, self.dropped = [], [], collections.Counter()

    def put(self, item):
        """Whether the call returns, rather than waits."""
        if self.is_stale(item):
            self.dropped["stale"] += 1
        elif self.on_full == "block" and not self.fits(item, self.ready + self.leased):
            return False
        elif not self.fits(item, self.leased):
            self.dropped["full"] += 1
        else:
            while not self.fits(item, self.ready + self.leased):
                del self.ready[0]
                self.dropped["full"] += 1
            self.ready.append(item)
        return True

    def lease(self):
        self.leased.append(item := self.ready.pop(0))
        item.deliveries += 1
        return item

    def settle(self, item, failed):
        self.leased.remove(item)
        if failed and item.deliveries == MAX_DELIVERIES:
            self.dropped["max_deliveries"] += 1
        elif failed:
            self.ready.insert(0, item)
            self.drop_stale()

    def drop_stale(self):
        self.dropped["stale"] += sum(map(self.is_stale, self.ready))
        self.ready = [item for item in self.ready if not self.is_stale(item)]

    def fits(self, item, others):
        return len(others) < CAPACITY and item.size + sum(other.size for other in others) <= MAX_BYTES

    def is_stale(self, item):
        return self.version - item.version > MAX_LAG


@pytest.mark.parametrize("on_full", ["block", "drop_oldest"])
def test_a_queue_does_what_its_model_does(connect, shm, on_full):
    client, model, rng, leases = connect(shm=shm), Model(on_full), random.Random(0), []
    limits = {"capacity": CAPACITY, "max_bytes": MAX_BYTES, "max_lag": MAX_LAG, "max_deliveries": MAX_DELIVERIES}
    queue = client.queue("q", on_full=on_full, weights="w", **limits)
    for mark in range(400):
        match rng.choices(["put", "lease", "settle", "publish"], [4, 3, 3, 1])[0]:
            case "put":
                item = Item(mark, rng.choice([1024, 1024, LARGE, 2 * LARGE]), max(model.version - rng.randrange(4), 0))
                with contextlib.nullcontext() if model.put(item) else pytest.raises(tb.Timeout):
                    queue.put(block(mark, item.size), version=item.version, timeout=0)
            case "lease" if model.ready:
                leases.append((model.lease(), queue.get(timeout=0)))
                assert mark_of(leases[-1][1].__enter__()) == leases[-1][0].mark
            case "settle" if leases:
                (item, lease), failed = leases.pop(rng.randrange(len(leases))), rng.random() < 0.6
                model.settle(item, failed)
                lease.__exit__(*((KeyError, KeyError(), None) if failed else (None, None, None)))
            case "publish":
                model.version = client.weights("w").publish(0)
                model.drop_stale()
        assert len(queue) == len(model.ready) + len(model.leased)
    assert collections.Counter(stats_of(queue)["dropped"]) == model.dropped
    assert model.dropped["stale"] and model.dropped["max_deliveries"]
    for _, lease in leases:
        lease.__exit__(None, None, None)
