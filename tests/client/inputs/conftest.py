import pytest

from tests.client.inputs.routes import TABLE_ROUTES, VALUE_ROUTES


@pytest.fixture(params=VALUE_ROUTES, ids=lambda route: route.__name__)
def as_value(request, client):
    """Sends a tree, and returns what comes back."""
    return lambda tree: request.param(client, tree)


@pytest.fixture(params=TABLE_ROUTES, ids=lambda route: route.__name__)
def as_batches(request, client):
    """Writes batches to a new table, and returns all of its items."""

    def write(*batches, **settings):
        replay = client.replay("t", capacity=100, **settings)
        for batch in batches:
            request.param(replay, batch)
        return next(replay.scan(100)).data

    return write
