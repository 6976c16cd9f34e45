"""Deltas and `named_tensors`, beside the clients, brokers and relays of a release."""

import zlib

import pytest

from tensorbroker.wire import codec
from tests.helpers import PATIENCE, in_thread, stats_of
from tests.models import LARGE, SMALL, follows, model, step
from tests.release.routes import Route

pytestmark = pytest.mark.system


@pytest.mark.parametrize("push", [None, True])
def test_a_released_client_follows_a_publisher_that_uses_deltas(release, connect, shared_broker, namespace, shm, push):
    source = f"""if True:
        import zlib, numpy as np, tensorbroker as tb
        client = tb.connect({shared_broker.address!r}, namespace={namespace!r}, shm={shm})
        subscriber, target = client.weights("w").subscribe(only=["a"], push={push}), {{"w": np.zeros(100_000, "f2")}}
        while True:
            print(subscriber.load_into(target, wait=True), zlib.crc32(target["w"]))
    """
    weights, tree = connect().weights("w"), model(100_000)
    with release.start_python("-u", "-c", source) as follower:
        for _ in range(4):
            version = weights.publish(step(tree), delta=True)
            assert in_thread(follower.stdout.readline).result(PATIENCE) == f"{version} {zlib.crc32(tree['a']['w'])}\n"
        assert follower.pid in release.checked_pids()
    assert stats_of(weights)["deltas"] == 3


@pytest.mark.parametrize("elements", [SMALL, LARGE])
@pytest.mark.parametrize("old", [Route("released"), Route("current", relay="released")], ids=str)
def test_a_released_broker_or_relay_carries_whole_versions(connect, network, old, shm, elements):
    client, tree = connect(network.server(old).address, shm=shm), model(elements)
    weights = client.weights("w")
    subscriber = weights.subscribe()
    for _ in range(2):
        weights.publish(step(tree), meta="é", delta=True)
        assert follows(subscriber, tree)
        tensors = subscriber.named_tensors()
        assert (tensors.meta, codec.same(dict(tensors)["b.w"], tree["b"]["w"])) == ("é", True)
    client.reset()
