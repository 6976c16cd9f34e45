"""Clients that have less of the broker than it seems: not its memory, or not its PUB port."""

import pytest

import tensorbroker as tb
from tests.helpers import until
from tests.hosts.roles import LARGE, LOCAL, SMALL, User, serve
from tests.proxy import Proxy

pytestmark = pytest.mark.system

PUB = 5556


def test_hosts_of_one_name_with_separate_shared_memory_use_the_socket(network):
    hub, twin = network.host(name="node"), network.host(name="node")
    address = serve(hub)
    near, far = hub.make(User, address, name="near"), twin.make(User, address, name="far")
    near.put(LARGE), far.pop(LARGE)
    far.put(LARGE), near.pop(LARGE)
    clients = near.clients()
    assert clients["near"]["host"] == clients["far"]["host"] == "node"
    assert (clients["near"]["transport"], clients["far"]["transport"]) == ("shm", "tcp")
    assert min(twin.traffic()) > LARGE
    near.share()
    with pytest.raises(RuntimeError, match="needs shared memory"):
        far.share()


def test_a_broker_on_every_interface_pushes_to_another_host(network):
    hub, edge = network.host(), network.host()
    address = serve(hub)
    learner, actor = hub.make(User, LOCAL), edge.make(User, address)
    actor.subscribe(SMALL, push=True)
    learner.publish(SMALL, 1)
    until(lambda: edge.traffic().received > SMALL)  # unasked
    assert actor.load() == 1


@pytest.mark.parametrize("blocked", ["refused", "dropped"])
def test_a_broker_on_every_interface_works_though_its_pub_port_is_out_of_reach(network, blocked):
    hub, edge = network.host(), network.host()
    address = serve(hub, pub=f"{'127.0.0.1' if blocked == 'refused' else '0.0.0.0'}:{PUB}")
    if blocked == "dropped":  # as a firewall does
        hub.run("ip", "rule", "add", "to", edge.ip, "sport", PUB, "blackhole")
    follows(hub.make(User, LOCAL), edge.make(User, address))
    assert f":{PUB}" not in edge.run("ss", "--tcp", "--numeric", "state", "established")


def test_a_forwarded_port_works_though_the_pub_port_there_is_another_brokers(network):
    hub, edge = network.host(), network.host()
    tunnel = edge.make(Proxy, serve(hub, pub=f"0.0.0.0:{PUB}"))
    edge.make(tb.serve, bind=LOCAL, pub=f"127.0.0.1:{PUB}")
    stranger, learner = edge.make(User, LOCAL), hub.make(User, LOCAL)
    actor = edge.make(User, tunnel.get("address"), name="actor")
    follows(learner, actor, meanwhile=lambda version: stranger.publish(SMALL, 100 + version))
    assert learner.clients()["actor"]["transport"] == "tcp"


def follows(learner, actor, meanwhile=lambda version: None):
    actor.subscribe(SMALL)
    for version, wait in enumerate([True, False, True, False], 1):
        meanwhile(version)
        loaded = actor.start("load", wait=wait)
        learner.publish(SMALL, version)
        assert loaded.result() == version
