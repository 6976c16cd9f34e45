import contextlib

import pytest

import tensorbroker as tb


@pytest.fixture
def join(addresses, namespace):
    """Makes clients in this test's namespace, of the three shared shards unless given others, and closes them."""
    clients = []

    def join(listed=addresses, **options):
        clients.append(tb.connect(listed, namespace=namespace, **options))
        return clients[-1]

    yield join
    for client in clients:
        with contextlib.suppress(tb.Error):
            client.close(timeout=0)
    for address in addresses:
        with tb.connect(address, namespace=namespace, shm=False) as janitor:
            janitor.reset()


@pytest.fixture
def client(join):
    return join()
