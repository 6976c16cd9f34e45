"""A broker that comes back with older weights than its subscribers have."""

import shutil

import numpy as np
import pytest

from tests.helpers import stats_of, until
from tests.journal.harness import Harness, recover


@pytest.mark.system
@pytest.mark.parametrize("looks", [True, False], ids=["looks at once", "looks after the numbers are used again"])
def test_after_a_restore_a_subscriber_ends_with_the_brokers_weights(site, client, connect, tmp_path, looks):
    weights, target = client.weights("w"), np.zeros(2, int)
    subscriber = connect(site.address).weights("w").subscribe()
    weights.publish(np.full(2, 1))
    shutil.copytree(site.path, tmp_path / "copy")
    weights.publish(np.full(2, 2))
    assert subscriber.load_into(target, wait=True) == 2
    site.stop()
    site.path = tmp_path / "copy"
    site.start()
    if looks:
        assert (subscriber.load_into(target, wait=True), target[0]) == (1, 1)
    assert weights.publish(np.full(2, 20)) == 2
    if not looks:
        until(lambda: stats_of(weights)["lag"] > 0)
    assert (subscriber.load_into(target, wait=True), target[0]) == (2, 20)
    until(lambda: stats_of(weights)["lag"] == 0)


def test_a_version_keeps_its_stamp_across_restarts_and_the_next_one_begins_a_lineage(path):
    def recovered():
        return recover(path)[0].namespaces["n"].resources["weights", "weights"].newest.stamp

    stamps = []
    for _ in range(3):
        with Harness(path) as harness:
            first, second = harness.publish(0)["stamp"], harness.publish(0)["stamp"]
            assert first[0] == second[0]
            if stamps:
                assert harness.resource("weights").place_of(stamps[-1]) == stamps[-1][1]
        assert recovered() == second
        stamps.append(second)
    assert [version for _, version in stamps] == [2, 4, 6]
    assert stamps[0][0] < stamps[1][0] < stamps[2][0]
