import contextlib
import itertools
import os
import signal
import socket
import sys

import pytest

import tensorbroker as tb
from tensorbroker.core.replay import compiled
from tests.proxy import Proxy

_numbers = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--compiled", action="store_true", help="Run the brokers and the core with Numba's kernels.")


def pytest_configure():
    """A shell's background job ignores SIGINT, and so would the children to which tests send Ctrl-C."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _no_inherited_broker(request):
    """A developer's own broker and namespace stay out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TENSORBROKER_")]:
            patch.delenv(name)
        patch.setenv("TENSORBROKER_COMPILED", str(int(request.config.getoption("compiled"))))
        compiled.load()
        yield


@pytest.fixture
def broker():
    """A broker of this test's own, to kill or to watch. Starting one is slow: prefer `connect`."""
    with tb.serve() as broker:
        yield broker


@pytest.fixture(scope="session")
def shared_broker():
    with tb.serve() as broker:
        yield broker


@pytest.fixture(scope="session")
def addresses(shared_broker):
    """Three shared brokers, to use as shards."""
    with tb.serve() as second, tb.serve() as third:
        yield [shared_broker.address, second.address, third.address]


@pytest.fixture(scope="session")
def brisk_broker():
    """A shared broker with a short lease, and so with frequent beacons, pings and reports."""
    with tb.serve(lease=0.6) as broker:
        yield broker


@pytest.fixture
def vacant_address():
    """An address where nothing listens, until the test starts a broker on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{holder.getsockname()[1]}"
        if sys.platform != "linux":  # only Linux lets a listener share the port that we keep from others
            holder.close()
        yield address


@pytest.fixture
def namespace():
    return f"test-{next(_numbers)}"


@pytest.fixture
def connect(shared_broker, namespace):
    """Makes clients in this test's namespace, of the shared broker unless given an address, and closes them."""
    clients = []

    def connect(address=None, **options):
        clients.append(tb.connect(address or shared_broker.address, **{"namespace": namespace, **options}))
        return clients[-1]

    yield connect
    for client in clients:
        with contextlib.suppress(tb.Error):  # a test may leave a write blocked, or its broker dead
            client.close(timeout=0)
    with tb.connect(shared_broker.address, namespace=namespace, shm=False) as janitor:
        janitor.reset()


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture(params=[True, False], ids=["shm", "tcp"])
def shm(request):
    return request.param


@pytest.fixture
def proxy(shared_broker):
    """`connect(proxy.address)` reaches the shared broker over a link that the test can break."""
    with Proxy(shared_broker.address) as proxy:
        yield proxy
