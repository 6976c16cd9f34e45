"""These tests run against both backends of a table, but for those that are marked `one_broker`."""

import contextlib

import pytest

import tensorbroker as tb


@pytest.fixture(params=["one broker", "shards"])
def backend(request):
    return request.param


@pytest.fixture
def connect(connect, backend, namespace, request):
    if backend == "one broker":
        yield connect
        return
    shards, clients = request.getfixturevalue("addresses")[:2], []
    yield lambda **options: clients.append(connect(shards, **options)) or clients[-1]
    with tb.connect(shards[1], namespace=namespace, shm=False) as janitor:
        for client in clients:
            with contextlib.suppress(tb.Error):
                client.close(timeout=0)
        janitor.reset()
