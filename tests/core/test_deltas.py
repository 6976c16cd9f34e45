"""What the core holds a delta to, while another thread applies it."""

import numpy as np
import pytest

from tensorbroker._limits import CHUNK, Limits
from tensorbroker.core.weights import Weights
from tensorbroker.protocol import WeightsVersion
from tensorbroker.protocol.weights_version import Link
from tensorbroker.shm.offload import patch_at_once
from tensorbroker.wire import codec, delta, multipart
from tests.core.harness import Harness, outcome
from tests.models import model, size_of, step

LIMITS = Limits()


def value_of(tree):
    return codec.Flat(tree, LIMITS).snapshot()


class Publishing(Harness):
    """Its deltas are applied only at `finish_patches`."""

    def __init__(self, tree, quota):
        super().__init__()
        self._patches, self.context.quotas = [], {"n": quota}
        self.context.patch = lambda *arguments: self._patches.append(arguments)
        self.publish(value_of(tree))
        self.weights = self.engine.namespaces["n"].find(Weights, "w")

    def publish(self, value, name="w", **fields):
        header = {"op": "weights.publish", "id": next(self._ids), "name": name, **fields}
        request, values = self.join().parse(header, LIMITS, self.now), [value, value_of(None)]
        request.reassembler = multipart.Reassembler([[each.layout, each.size, None] for each in values], LIMITS, None)
        request.values = request.reassembler.values = values
        self.engine.submit(request, self.now)
        return request

    def patch(self, tree):
        newest = self.weights.newest
        return self.publish(delta.encode(newest.values[0], value_of(tree), LIMITS), base=newest.stamp)

    def finish_patches(self):
        while self._patches:
            patch_at_once(*self._patches.pop())
        self.engine.turn(self.now)

    def holds(self, tree):
        return codec.same(codec.decode(self.weights.newest.values[0], LIMITS), tree)


def test_a_version_that_comes_meanwhile_wins_and_only_one_delta_is_applied_at_a_time():
    core, other = Publishing(model(), 1 << 20), model(seed=1)
    first, second = core.patch(step(model())), core.patch(step(model()))
    assert (outcome(first), outcome(second), core.engine.busy) == ("waiting", "Invalid", False)
    core.publish(value_of(other))
    core.finish_patches()
    assert (outcome(first), core.weights.version, core.holds(other)) == ("Invalid", 2, True)


@pytest.mark.parametrize(("size", "copies", "quota"), [(100_000, 20, 1_000_000), (CHUNK // 2, 3, 7_000_000)])
def test_a_small_delta_cannot_make_a_version_that_there_is_no_room_for(size, copies, quota):
    """It unties one array. The larger result would fit, but not beside its base."""
    layout = codec.header.dumps((dict.fromkeys(range(copies), ("leaf", 0)), [("numpy", "|u1", (size,))]))
    core = Publishing(1, quota)
    core.publish(codec.Value(layout, size, [np.ones(size, np.uint8)]))
    used, request = core.context.budget.used, core.patch({n: np.ones(size, np.uint8) for n in range(copies)})
    assert (outcome(request), core.context.budget.used) == ("LimitExceeded", used)


def test_the_memory_for_a_result_is_held_until_it_is_made_even_if_its_client_has_gone():
    tree = {"w": np.zeros(CHUNK + 1, np.uint8)}
    core = Publishing(tree, 1 << 30)
    used, request = core.context.budget.used, core.patch(tree | {"more": np.ones(CHUNK, np.uint8)})
    core.engine.interrupt(request.session, core.now)
    assert core.context.budget.used > used + CHUNK // 2
    core.finish_patches()
    assert (core.context.budget.used, core.weights.version) == (used, 1)


def test_kept_deltas_are_given_up_before_a_write_is_refused():
    tree = model()
    core = Publishing(tree, int(2.5 * size_of(tree)))
    for _ in range(10):
        core.patch(step(tree, 0.2))
        core.finish_patches()
    assert core.weights.account.bytes > 1.6 * size_of(tree)
    assert outcome(core.publish(value_of(tree), name="kept")) == "done"
    assert (core.weights.newest.links, core.holds(tree), core.context.budget.caches) == ((), True, {})


def test_a_long_chain_of_many_small_tensors_gives_way_to_the_whole():
    tree = {n: np.zeros(512, np.uint8) for n in range(1500)}
    values = [value_of(tree), value_of(None)]
    links = [Link([1, n], delta.Delta(delta.encode(values[0], values[0], LIMITS), LIMITS)) for n in (1, 2, 3)]
    version = WeightsVersion(LIMITS, [1, 4], values, links=links)
    assert ["bases" in version.answer({"base": [1, n]}, mapped=False)[0] for n in (1, 2, 3)] == [False, True, True]
