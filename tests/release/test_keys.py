"""The key files that a release made admit and refuse the same clients, whichever version reads them.

A release knows no scopes, and never gives a scoped key the rights of a full one.
"""

import pytest

import tensorbroker as tb
from tensorbroker.net.keys import ClientKey
from tests.peer import NONE, Peer
from tests.release.routes import ROUTES, Route

pytestmark = pytest.mark.system

each_route = pytest.mark.parametrize("route", [route for route in ROUTES if route.keys], ids=str)


@pytest.fixture(scope="module")
def scoped_keys(current, released_keys):
    """Today's `keygen` has added these to the released folder."""
    scopes = {"inside": ["--namespace", "test-*"], "outside": ["--namespace", "other-*"], "reader": ["--read-only"]}
    for name, flags in scopes.items():
        current.run_command("keygen", released_keys, "--add", name, *flags)
    return {name: released_keys / f"{name}.key" for name in scopes}


@each_route
@pytest.mark.parametrize(
    ("name", "error"), [("client", None), ("added", None), ("revoked", "Unauthorized"), (None, "Unauthorized")]
)
def test_only_an_allowed_key_is_admitted(
    released_interpreter, current_interpreter, released_keys, address, namespace, name, error
):
    key = name and released_keys / f"{name}.key"
    for interpreter in released_interpreter, current_interpreter:
        with interpreter.connect(address, namespace=namespace, key=key) as client:
            assert client.run("errors.write") == error


@each_route
@pytest.mark.parametrize("name", ["inside", "outside", "reader"])
def test_a_scoped_key_writes_only_where_every_server_knows_its_scope(
    released_interpreter, current_interpreter, scoped_keys, route, address, namespace, name
):
    is_known = "released" not in (route.broker, route.relay)
    for interpreter in released_interpreter, current_interpreter:
        with interpreter.connect(address, namespace=namespace, key=scoped_keys[name]) as client:
            assert client.run("errors.write") == (None if is_known and name == "inside" else "Unauthorized")


def test_a_relay_passes_nothing_of_a_scoped_key_to_a_released_broker(network, scoped_keys, connect, namespace):
    route = Route("released", relay="current", keys=True)
    address = network.server(route).address
    with pytest.raises(tb.Unauthorized, match="the broker is too old to hold a client to the scoped key 'reader'"):
        len(connect(address, key=scoped_keys["reader"]).store())
    with Peer(address, namespace, **ClientKey.read(scoped_keys["reader"]).socket_options()) as peer:
        peer.send(peer.hello)
        peer.post("store.set", name="default", keys=["before the welcome"], values=[NONE])
        assert all("error" in peer.receive() for _ in range(2))
    assert len(connect(address, key=network.key(route)).store()) == 0


def test_scopes_hold_across_a_released_relay_whose_own_key_is_scoped(
    release, current, network, released_keys, scoped_keys, connect
):
    broker = network.server(Route("current", keys=True))
    with (
        release.serve("--upstream", broker.address, "--upstream-key", scoped_keys["inside"]) as old,
        current.serve("--upstream", old.address, "--keys", released_keys) as new,
    ):
        connect(old.address).store()["k"] = 1
        with pytest.raises(tb.Unauthorized, match="key 'inside' is only for"):
            len(connect(old.address, namespace="other-1").store())
        store = connect(new.address, key=scoped_keys["reader"]).store()
        assert store["k"] == 1
        with pytest.raises(tb.Unauthorized, match="key 'reader' is read-only"):
            store["k"] = 2
