"""One broker with a key of each kind, and relays before it. Each test works in a namespace `ours-...` of its own."""

import contextlib
import functools
import itertools

import pytest

import tensorbroker as tb
from tensorbroker.server.auth import Keyring
from tests.keys.helpers import SCOPES, Entrance

_numbers = itertools.count()


@pytest.fixture
def namespace():
    return f"ours-{next(_numbers)}"


@pytest.fixture(scope="session")
def log_file(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "broker.log"


@pytest.fixture(scope="session")
def entrances(tmp_path_factory, log_file):
    """`entrances(name)` starts a server when it is first needed. Each relay has a full key to its upstream."""

    @functools.cache
    def entrances(name):
        keyring = Keyring(tmp_path_factory.mktemp("keys"))
        keyring.create()
        for key, (namespaces, read_only) in SCOPES.items():
            keyring.add(key, namespaces, read_only=read_only)
        if name == "broker":
            (config := keyring.path / "broker.toml").write_text(f"log_file = '{log_file}'\nlog_level = 'info'\n")
            options, prefix = {"config": config}, ""
        else:
            upstream = entrances({"relay": "broker", "chain": "relay"}[name])
            options, prefix = (
                {"upstream": upstream.address, "upstream_key": upstream.key("full")},
                upstream.named("full/"),
            )
        return Entrance(servers.enter_context(tb.serve(keys=keyring.path, **options)).address, keyring, prefix)

    with contextlib.ExitStack() as servers:
        yield entrances


@pytest.fixture
def direct(entrances):
    return entrances("broker")


@pytest.fixture(params=["broker", *(pytest.param(name, marks=pytest.mark.system) for name in ("relay", "chain"))])
def entrance(request, entrances):
    return entrances(request.param)


@pytest.fixture
def connect(namespace):
    """`connect(entrance, key)` makes a client in this test's namespace."""
    with contextlib.ExitStack() as clients:

        def close(client):
            with contextlib.suppress(tb.Error):  # A test may leave a refused write behind.
                client.close(timeout=0)

        def connect(entrance, key, **options):
            client = tb.connect(entrance.address, key=entrance.key(key), **{"namespace": namespace, **options})
            clients.callback(close, client)
            return client

        yield connect


@pytest.fixture
def owner(connect, direct):
    """A client of the broker itself, with a full key."""
    return connect(direct, "full", name="owner")
