"""These fixtures run the releases and today's package. A test that uses `release` runs once for each release.

A new test can use `released_broker.address` or `released_relay.address` with the ordinary `connect` fixture, start a
server of its own with `release.serve(*flags)`, and run a released client with `release.run_script(source, *arguments)`.
`current` does the same for today's package.
"""

import contextlib
import functools

import pytest

from tests.release import history
from tests.release.helpers import Installation
from tests.release.interpreter import Interpreter
from tests.release.routes import ROUTES, Network, Route


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    """`install(version)` gives a release's `Installation`, and extracts its tree the first time."""

    @functools.cache
    def install(version):
        tree = tmp_path_factory.mktemp("release")
        history.extract(version, tree)
        return Installation(tree, tmp_path_factory.mktemp("installation"))

    return install


@pytest.fixture(scope="session", params=history.RELEASES)
def release(request, install):
    return install(request.param)


@pytest.fixture(scope="session")
def current(tmp_path_factory):
    return Installation(history.ROOT, tmp_path_factory.mktemp("installation"))


@pytest.fixture(scope="session")
def released_interpreter(release):
    with contextlib.closing(Interpreter(release)) as interpreter:
        yield interpreter


@pytest.fixture(scope="session")
def current_interpreter(current):
    with contextlib.closing(Interpreter(current)) as interpreter:
        yield interpreter


@pytest.fixture(scope="session")
def released_keys(release, tmp_path_factory):
    """The released `keygen` made this folder, with `client.key` and `added.key` allowed, and `revoked.key` not."""
    folder = tmp_path_factory.mktemp("keys")
    for flags in [], ["--add", "added"], ["--add", "revoked"], ["--revoke", "revoked"]:
        release.run_command("keygen", folder, *flags)
    return folder


@pytest.fixture(scope="session")
def network(release, current, released_keys):
    with Network({"released": release, "current": current}, released_keys) as network:
        yield network


@pytest.fixture
def released_broker(network):
    """The tests share this broker, so each must keep to its own `namespace`."""
    return network.server(Route("released"))


@pytest.fixture
def released_relay(network):
    """The tests share this relay, whose upstream is today's broker at `network.server(Route("current"))`."""
    return network.server(Route("current", relay="released"))


@pytest.fixture(params=ROUTES, ids=str)
def route(request):
    return request.param


@pytest.fixture
def address(network, route):
    return network.server(route).address


@pytest.fixture(params=["released_writes", "current_writes"])
def clients(request, released_interpreter, current_interpreter, network, route, address, namespace, shm):
    """A writer and a reader, one of each version, share a namespace at the end of a route."""
    options = {"namespace": namespace, "shm": shm, "key": network.key(route)}
    with (
        released_interpreter.connect(address, **options) as released,
        current_interpreter.connect(address, **options) as current,
    ):
        yield (released, current) if request.param == "released_writes" else (current, released)
        current.run("namespaces.reset")


@pytest.fixture
def writer(clients):
    return clients[0]


@pytest.fixture
def reader(clients):
    return clients[1]
