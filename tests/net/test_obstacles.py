"""What keeps a client from connecting on its own side is named: a host name, or a lack of descriptors."""

import socket
from types import SimpleNamespace

import pytest
import zmq

import tensorbroker as tb
from tensorbroker._limits import Limits
from tensorbroker.net import resolver
from tensorbroker.net.address import Address
from tensorbroker.server import sockets
from tests.helpers import posix_only, run_script, until


@pytest.fixture
def names(monkeypatch):
    """The hosts that resolve, each with its addresses. ZeroMQ, which asks the system itself, is given numbers."""
    names, connect = {}, zmq.Socket.connect

    def getaddrinfo(host, port, **_):
        if host not in names:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET6 if ":" in each else socket.AF_INET, 0, 0, "", (each, 0)) for each in names[host]]

    def connect_by_number(self, url):
        if "broker.test" not in url:
            return connect(self, url)
        if usable := [each for each in names.get("broker.test", ()) if self.ipv6 or ":" not in each]:
            return connect(self, Address.parse(url)._replace(host=usable[0]).url())
        return None

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(zmq.Socket, "connect", connect_by_number)
    return names


def test_a_name_that_does_not_resolve_is_the_reason_given(connect, names):
    with pytest.raises(tb.Unavailable, match=r"has not answered.*the host name 'broker\.test' does not resolve"):
        len(connect("broker.test:5555", timeout=0.3).store())


def test_a_name_with_both_sorts_of_address_is_reached_over_ipv4(names):
    names["broker.test"] = ["::1", "127.0.0.1"]
    assert resolver.resolve(Address("broker.test", 1)) == ("127.0.0.1", 1)


def test_a_name_with_only_an_ipv6_address_is_reached_on_both_ports(connect, request):
    try:
        broker = tb.serve(bind="[::1]:0")
    except tb.Error:
        pytest.skip("needs IPv6 on loopback")
    with broker:
        request.getfixturevalue("names")["broker.test"] = ["::1"]
        client = connect(f"broker.test:{Address.parse(broker.address).port}")
        subscriber = client.weights("w").subscribe(push=True)
        client.weights("w").publish(1)
        until(lambda: subscriber._state.subscription.announced[1] == 1)


@posix_only
def test_a_process_that_runs_out_of_descriptors_gets_an_error_and_goes_on(shared_broker, namespace):
    script = """
        import resource, sys, tensorbroker as tb
        for limit in range(60, 72):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
            clients = []
            try:
                while True:
                    clients.append(tb.connect(sys.argv[1], namespace=sys.argv[2]))
            except tb.LimitExceeded as error:
                assert "file descriptors" in str(error)
            print(sum(len(client.store()) == 0 for client in clients) > 1)
            for client in clients:
                client.close()
    """
    assert set(run_script(script, shared_broker.address, namespace).stdout.split()) == {"True"}


def test_a_pub_port_that_stays_taken_after_a_revocation_is_bound_again_later(caplog):
    anywhere = Address("127.0.0.1", 0)
    with zmq.Context() as context, socket.socket() as squatter:
        own = sockets.Sockets(context, SimpleNamespace(bind=anywhere, pub=anywhere, limits=Limits()), {})
        try:
            own.drop_subscribers()
            until(lambda: _binds(squatter, own.pub_address))
            for now in range(20):
                own.drop_subscribers()
                own.bind_again(now)
            assert (own.next_due, len(caplog.messages)) == (20, 1)
            squatter.close()
            own.bind_again(20)
            assert own.next_due == float("inf")
        finally:
            own.close()
            context.destroy(linger=0)


def _binds(listener, address):
    try:
        listener.bind(address)
    except OSError:
        return False
    listener.listen()
    return True
